"""From settings to an experiment, and from an experiment to compiled generations and scores. Nothing here prints."""
