from overspill.policy.paging.thrashing import Guard


class Turns:
    def __init__(self):
        self.guard, self.now = Guard(), 0.0

    def take(self, count, kernel, in_place=None, move=1.0):
        """Return whether the page stayed on the host, in each turn."""
        stayed = []
        for _ in range(count):
            self.guard.gpu_uses(self.now)
            stayed.append(stays := 0 in self.guard.staying)
            pages, seconds = ([], 0.0) if stays else ([0], move)
            self.guard.came(pages, seconds)
            self.now += seconds + (in_place or kernel if stays else kernel)
            self.guard.cpu_uses(self.now, pages, seconds)
            self.now += seconds
        return stayed


def test_a_page_stays_after_three_rounds():
    assert Turns().take(8, kernel=1) == [False] * 3 + [True] * 5


def test_moves_that_are_a_small_part_of_a_round_go_on():
    assert not any(Turns().take(8, kernel=20))


def test_a_page_that_is_slower_in_place_is_let_go_and_tried_ever_less_often():
    expected = [False] * 3 + [True] * 2 + [False] * 12 + [True] * 2 + [False] * 20
    assert Turns().take(len(expected), kernel=1, in_place=10) == expected


def test_a_page_is_let_go_once_the_cpu_loses_interest():
    turns = Turns()
    turns.take(4, kernel=1)
    for _ in range(5):
        assert turns.guard.staying
        turns.guard.gpu_uses(turns.now)
    assert not turns.guard.staying
