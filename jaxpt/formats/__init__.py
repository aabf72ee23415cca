"""Other tools' files, in and out."""

# Of a recurrent model in another tool's file. Each layer takes time to build, however small it is.
MOST_LAYERS = 64
