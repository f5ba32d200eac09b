"""What a sample is: the files, the fields and the layout."""
