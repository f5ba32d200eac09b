"""Tables of labels and lists of ids, as people save them."""
