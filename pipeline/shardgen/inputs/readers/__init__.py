"""One module for each form of input file. They all give the same batches of rows."""
