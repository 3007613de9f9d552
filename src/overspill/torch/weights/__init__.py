"""This package pages weights.

An operator's kernel override (`operators`) finds its weight (`registry`), and hands the read to a
`Prefetcher`, which follows a `Schedule`. Between passes, a `Planner` decides which pages to evict
and which weights to pack. `WeightPager` puts those together for `offload`, and `InterposedPager`
for `overspill run`.
"""
