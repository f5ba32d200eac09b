"""The support for Keras, on any back end."""
