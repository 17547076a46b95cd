"""Counts the kernels that a compiled program launches, from its text."""

import functools
import math
import re

LAUNCH = re.compile(r" (fusion|custom-call|copy|sort|convolution|dot|reduce)\(")


def count(text, only=""):
    """Launches in one run, of those whose line holds `only`. Infinite under a loop whose end depends on the data."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def turns(line):
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
            return int(known[1])
        condition = bodies[re.search(r"condition=(%[\w.-]+)", line)[1]]
        limit = re.search(r"s32\[\]\S* constant\((\d+)\)", condition)
        is_counter = limit and re.search(r"ROOT .* compare\(.*direction=LT", condition)
        return int(limit[1]) if is_counter else math.inf

    @functools.cache
    def launches(name):
        total = 0
        for line in bodies[name].splitlines():
            if " while(" in line:
                each = launches(re.search(r"body=(%[\w.-]+)", line)[1])
                total += each and each * turns(line)
            elif " call(" in line or " conditional(" in line:
                total += sum(launches(callee) for callee in re.findall(r"%[\w.-]+", line) if callee in bodies)
            elif LAUNCH.search(line):
                total += bool(re.search(only, line))
        return total

    return launches(re.search(r"^ENTRY (%\S+)", text, re.M)[1])
