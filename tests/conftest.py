"""The order of the tests."""

# These start processes. With the quick folders last, two test workers finish together.
SLOW_FOLDERS = {"api", "cli", "real", "remote", "reporting", "search", "workloads"}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in SLOW_FOLDERS)
