"""Feeding Keras, on any back end."""
