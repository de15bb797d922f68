"""The proof: trials on the user's model, and the profile that they give."""
