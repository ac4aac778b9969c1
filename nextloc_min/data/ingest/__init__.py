"""The stages of `nextloc_min.data.reader.read`."""
