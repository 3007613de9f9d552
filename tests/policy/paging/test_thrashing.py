from overspill.policy.paging.thrashing import ThrashingDetector


class Cycles:
    def __init__(self):
        self.detector, self.now = ThrashingDetector(), 0.0

    def run(self, count, kernel, in_place=None, move=1.0):
        """Return whether the page stayed on the host, in each cycle."""
        stayed = []
        for _ in range(count):
            self.detector.note_gpu_use(self.now)
            stayed.append(stays := 0 in self.detector.kept_on_host)
            pages, seconds = ([], 0.0) if stays else ([0], move)
            self.detector.note_promotion(pages, seconds)
            self.now += seconds + (in_place or kernel if stays else kernel)
            self.detector.note_cpu_use(self.now, pages, seconds)
            self.now += seconds
        return stayed


def test_a_page_stays_after_three_cycles():
    assert Cycles().run(8, kernel=1) == [False] * 3 + [True] * 5


def test_moves_that_are_a_small_part_of_a_cycle_go_on():
    assert not any(Cycles().run(8, kernel=20))


def test_a_page_that_is_slower_in_place_is_released_and_tried_ever_less_often():
    expected = [False] * 3 + [True] * 2 + [False] * 12 + [True] * 2 + [False] * 20
    assert Cycles().run(len(expected), kernel=1, in_place=10) == expected


def test_a_page_is_released_once_the_cpu_loses_interest():
    cycles = Cycles()
    cycles.run(4, kernel=1)
    for _ in range(5):
        assert cycles.detector.kept_on_host
        cycles.detector.note_gpu_use(cycles.now)
    assert not cycles.detector.kept_on_host
