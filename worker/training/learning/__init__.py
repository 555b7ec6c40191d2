"""`learn`: a model's heads, fitted further to corrections and kept only if that helps."""
