"""Keras layers that keep labels out of the gradients of split learning."""
