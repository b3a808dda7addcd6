"""Parses, matches, sorts and recurses, for about as many seconds as the argument says."""

import json
import re
import sys


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


for _ in range(int(sys.argv[1]) * 40):
    rows = [{"id": n, "name": f"row {n * 7919 % 1000}", "tags": [n, [n / 3]]} for n in range(3000)]
    text = json.dumps(rows)
    sorted(json.loads(text), key=lambda row: row["name"])
    re.sub(r"\d+", lambda found: found.group()[::-1], text)
    fibonacci(20)
