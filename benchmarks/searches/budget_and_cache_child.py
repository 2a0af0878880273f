"""Times the `fit` of one random search. Arguments: SEARCH OPTIONS, the second as JSON."""

import json
import sys
import time

from benchmarks.searches import random_cases


def main(name, extra_options):
    from throughput import RandomizedSearchCV

    X, y = random_cases.data_for(name)
    model, space, options = random_cases.arguments_for(name)
    search = RandomizedSearchCV(model, space, **options | json.loads(extra_options))

    start = time.perf_counter()
    search.fit(X, y)
    seconds = time.perf_counter() - start

    fits = search.sharing_.trained
    print(json.dumps({"seconds": seconds, "refit_seconds": search.refit_time_, "fits": fits}))


if __name__ == "__main__":
    main(*sys.argv[1:])
