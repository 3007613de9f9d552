def sweep_an_array(cuda):
    import overspill

    with overspill.Space("8MiB", device="cuda:0") as space:
        array = space.array((64, 1 << 18), "uint8")
        for chunk in array.chunks(2, stream=cuda.stream):
            cuda.add(chunk.address, chunk.nbytes, chunk.start)
        array[:8].prefetch()
        assert list(array.numpy()[:, -1]) == [row - row % 2 for row in range(64)]


def test_a_space_works_behind_the_interposer(run):
    assert run(sweep_an_array, "--budget", "64MiB").gpu["peak_fast_bytes"] == 8 << 20
