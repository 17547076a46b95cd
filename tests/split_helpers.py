"""The sets that a data task would get, without the task."""

from neuroevo.data import splits


def prepare_splits(train, validation, test, **options):
    """The three sets, and the labels that their y indexes."""
    pool = splits.collect(train, validation, test, **options)
    return splits.divide(pool).sets, pool.labels
