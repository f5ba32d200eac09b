"""The adapters for Keras, TensorFlow, PyTorch and JAX: the only package that imports a framework."""
