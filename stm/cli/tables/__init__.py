"""The files and output of `stm cluster`. These modules import pandas, which is an extra."""
