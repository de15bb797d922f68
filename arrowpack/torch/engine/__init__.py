"""One call of a model, from top to bottom in `dispatch.py`: decide, plan, run, restore."""
