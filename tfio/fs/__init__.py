"""The file system: back ends, open files, read-ahead and atomic writes."""
