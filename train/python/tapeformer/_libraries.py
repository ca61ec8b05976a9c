"""The makers' own libraries, which the engine calls for the jobs that it does not do itself."""
