"""Other tools' files, in and out."""

# Of a recurrent model in another tool's file. Each layer takes time to build, however small it is.
MAX_LAYERS = 64
