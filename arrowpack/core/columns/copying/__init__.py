"""The copy kernels, and the two ways to use them: gather and scatter."""
