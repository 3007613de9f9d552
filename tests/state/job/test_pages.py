import numpy as np

from overspill.memory.hashing import DIGEST_WORDS, PAGE, page_count
from overspill.state.job.pages import PageTable
from overspill.state.job.schema import ItemSpec


def table(**sizes):
    """Return a table of items with these sizes, in which all pages have the same digest."""
    specs = [ItemSpec(name, "numpy", "uint8", 1, (size,), False) for name, size in sizes.items()]
    return PageTable(specs, np.zeros((sum(map(page_count, sizes.values())), DIGEST_WORDS), "u8"))


def test_a_run_of_dirty_pages_ends_with_its_item():
    before, now = (table(a=2 * PAGE + 5, empty=0, b=3 * PAGE) for _ in range(2))
    now.rows[[1, 2, 3, 5], -1] = 1
    runs = now.dirty_since(before)
    assert runs == [("a", 1, PAGE + 5), ("b", 0, PAGE), ("b", 2, PAGE)]
    assert now.indices(runs) == [1, 2, 3, 5]


def test_a_page_is_dirty_if_it_is_new_or_its_size_changed_even_with_the_same_digest():
    before = table(gone=PAGE, grown=PAGE + 1, shrunk=2 * PAGE, same=PAGE + 1)
    now = table(same=PAGE + 1, new=9, grown=PAGE + 2, shrunk=PAGE + 7)
    assert now.dirty_since(before) == [("new", 0, 9), ("grown", 1, 2), ("shrunk", 1, 7)]
