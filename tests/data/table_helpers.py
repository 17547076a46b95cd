"""A small table, and the writing and reading of others."""

import csv
import io

from neuroevo.data import read_examples

TABLE = """\
length,mass,site,species
-1.5,1200.25,Zürich,oak
2.25,,Bern,café
0.5,13400,Zürich,elm
4,800.5,New York,oak
"""
HEADER, BODY = TABLE.split("\n", 1)


def reader(folder):
    def write_and_read(data, name="a.csv", **options):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_examples(folder / name, **options)

    return write_and_read


def written(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()
