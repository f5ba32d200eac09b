"""URLs give what a local copy gives, in few requests."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import (
    STORAGES,
    as_bytes,
    documented,
    labels,
    loader_of,
    ragged,
    run_script,
    samples_of,
    write,
    write_cohort,
    write_episodes,
    write_shards,
)
from tensorgen import ConfigError, Field, Groups, Loader, Patches, Samples, Windows

READS = {"shuffle": True, "read_size": 400, "shuffle_buffer": 4000, "batch_size": 7}


def run(*described, **arguments):
    with loader_of(*described, **READS | arguments) as loader:
        ids, batches = zip(*loader.with_ids(), strict=True)
        return ids, as_bytes(batches), loader.state_dict()


def by_id(*described, **arguments):
    with loader_of(*described, **arguments) as loader:
        return {id: [leaf.tolist() for leaf in batch] for (id,), batch in loader.with_ids()}


def object_bytes(store):
    return sum(request.size for request in store.log)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_bucket_and_a_web_server_give_what_a_local_copy_gives(store, storage):
    paths = write_shards(store.folder / "my shards", **STORAGES[storage])
    expected = run(paths)
    assert run("s3://bucket/my shards/*.h5", storage_options=store.storage_options) == expected
    assert run([f"{store.address}/bucket/my%20shards/{path.name}" for path in paths]) == expected


@pytest.mark.parametrize("pattern", ["", "s0.h5"])
def test_an_s3_server_may_send_a_range_with_status_200(store, pattern):
    write_shards(store.folder)
    store.range_status, arguments = 200, {"layout": "rows", "storage_options": store.storage_options}
    assert run(f"s3://bucket/{pattern}", **arguments) == run(store.folder / pattern, layout="rows")


def test_workers_give_the_same(store):
    paths = write_shards(store.folder, **STORAGES["row chunks"])
    assert run("s3://bucket", storage_options=store.storage_options, num_workers=2) == run(paths)


def files(folder):
    write_cohort(folder)
    return ["x", "y"], {"layout": "files"}


def groups(folder):
    write_episodes(folder / "a.h5")
    return [Field("x", shape=(4, None, None))], {"layout": Groups("/data")}


def windows(folder):
    write_episodes(folder / "a.h5")
    return ["x", "step"], {"layout": Windows(3, within="/data")}


def patches(folder):
    volume = np.arange(12**3).reshape(12, 12, 12)
    write(folder / "a.h5", x=(volume, {"chunks": (5, 5, 5), "compression": "gzip"}), y=volume)
    return ["x", "y"], {"layout": Patches((6, 6, 6), stride=3)}


def function(folder):
    write_shards(folder)
    return [Field(read=lambda file, row: file["x"][row] + 1), "y"], {"layout": "rows"}


def uneven_rows(folder):
    """Some of these rows are far longer than the mean, and so find no room in their block."""
    rng = np.random.default_rng(0)
    for number in range(2):
        rows = [rng.integers(99, size=2000 if row % 37 == 5 else row % 9, dtype="i4") for row in range(150)]
        names = np.array([f"é{row}" * (row % 3) for row in range(150)], h5py.string_dtype())
        ends = np.cumsum(list(map(len, rows)))
        write(folder / f"{number}.h5", x=ragged(rows), name=names, flat=np.concatenate(rows), ends=ends)
    inputs = [Field("x", shape=(None,)), Field("flat", row_ends="ends", shape=(None,)), "name"]
    return inputs[:2], {"sample_weight": "name"} | {"layout": "rows", "read_size": 4000, "shuffle_buffer": 100_000}


def decoded_windows(folder):
    write(folder / "a.h5", x=ragged([np.full(1 + row % 7, row, "u2") for row in range(300)]))
    return [Field("x", decode=np.sum, shape=(3,))], {"layout": Windows(3), "read_size": 2000, "shuffle_buffer": 20_000}


@pytest.mark.parametrize("kind", [files, groups, windows, patches, function, uneven_rows, decoded_windows])
def test_every_layout_gives_the_values_of_plain_local_reads(store, kind):
    fields, arguments = kind(store.folder)
    expected = by_id(store.folder, *fields, **arguments | {"read_size": 0, "batch_size": 1})
    remote = READS | arguments | {"storage_options": store.storage_options}
    assert by_id("s3://bucket/", *fields, **remote | {"batch_size": 1}) == expected
    assert run("s3://bucket/", *fields, **remote) == run(store.folder, *fields, **arguments)


def images(folder, count=1500, **options):
    rng = np.random.default_rng(0)
    for number in range(2):
        x = rng.integers(256, size=(count, 6000), dtype="u1")
        data = ragged([row[: rng.integers(3000, 6000)] for row in x]) if options.get("ragged") else (x, options)
        write(folder / f"{number}.h5", x=data, y=np.arange(count))
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 6000), "compression": "gzip"}, {"ragged": True}])
def test_neighbouring_rows_are_fetched_together_once_and_shuffled(store, options):
    stored = images(store.folder, **options)
    arguments = {"shuffle": True, "read_size": "128KiB", "shuffle_buffer": "10MiB"}
    x = Field("x", shape=(None,))
    with loader_of("s3://bucket", x, "y", storage_options=store.storage_options, **arguments) as loader:
        store.log.clear()
        order = np.concatenate([y for _, y in loader])
    assert sorted(order) == sorted([*range(1500)] * 2)
    assert len(set(order[:32] // 100)) > 8
    assert len(store.log) < (500 if "ragged" in options else 300)  # HDF5 puts some rows in gaps of earlier heaps.
    # A heap's collection is read whole when it is first met, though other blocks have some of its rows.
    assert object_bytes(store) < (1.5 if "ragged" in options else 1.3) * stored


def test_a_state_records_read_size_and_serves_a_local_copy(store):
    paths = write_shards(store.folder)
    with loader_of("s3://bucket", storage_options=store.storage_options, shuffle=True) as loader:
        batches = iter(loader)
        next(batches)
        state, rest = json.loads(json.dumps(loader.state_dict())), labels(batches)
    with loader_of(paths, shuffle=True, read_size=state["settings"]["read_size"]) as loader:
        loader.load_state_dict(state)
        assert labels(loader) == rest
    with loader_of(paths, shuffle=True) as loader, pytest.raises(ConfigError, match="read_size: 1048576 in the state"):
        loader.load_state_dict(state)


def test_a_second_start_makes_one_listing_or_one_request_a_file(store):
    paths = write_shards(store.folder, **STORAGES["blocks"])
    urls = [f"{store.address}/bucket/{path.name}" for path in paths]
    for source, options, count in ("s3://bucket/*.h5", store.storage_options, 1), (urls, None, 3):
        samples_of(source, storage_options=options)
        store.log.clear()
        assert len(samples_of(source, storage_options=options)) == 100
        assert len(store.log) == count
    write(paths[0], x=np.zeros((2, 4, 6), "f4"), y=[0, 1])
    assert len(samples_of(urls)) == 62


def test_nothing_is_kept_of_a_server_that_gives_no_version(store):
    store.validators = ()
    url = f"{store.address}/bucket/a.h5"
    for name in "xz":
        write(store.folder / "a.h5", **{name: np.arange(4)})
        assert samples_of(url, layout="rows").values(name).tolist() == [0, 1, 2, 3]


def test_paired_files_and_tables_take_the_same_credentials(store):
    write(store.folder / "a_x.h5", x=np.zeros((4, 2)))
    write(store.folder / "a_y.h5", y=np.arange(4))
    options = {"storage_options": store.storage_options, "num_workers": 0}
    for rule in ("_x", "_y"), "s3://bucket/a_y.h5", lambda path: path.replace("_x", "_y"):
        assert Samples("s3://bucket/a_x.h5", "x", **options).values(Field("y", file=rule)).tolist() == [0, 1, 2, 3]
    listed = Samples.from_table({"file": ["a_y.h5"] * 2, "row": [3, 1]}, "y", folder="s3://bucket", **options)
    assert listed.values("y").tolist() == [3, 1]


def test_urls_that_differ_only_in_their_queries_are_different_files(store):
    for number in range(2):
        write(store.folder / f"{number}.h5", x=np.full((2, 3), number))

    def by_query(request):
        request.path = f"/bucket/{request.path[-1]}.h5"

    store.intercept = by_query
    urls = [f"{store.address}/download?id={number}" for number in range(2)]
    assert samples_of(urls, "x", layout="rows").values("x")[:, 0].tolist() == [0, 0, 1, 1]
    listed = Samples.from_table({"file": urls, "row": [0, 1]}, "x", num_workers=0)
    assert listed.values("x")[:, 0].tolist() == [0, 1]


def test_local_paths_and_urls_are_not_listed_together(store):
    paths = write_shards(store.folder)
    with pytest.raises(ConfigError, match=r"Samples\.mix"):
        samples_of([paths[0], f"{store.address}/bucket/s1.h5"])
    mixed = Samples.mix([samples_of(paths[0]), samples_of(f"{store.address}/bucket/s1.h5")], [40, 33])
    with loader_of(mixed) as loader:
        assert sorted(labels(loader)) == list(range(73))


def test_ranks_that_start_together_scan_once(store, tmp_path, monkeypatch):
    write_shards(store.folder, **STORAGES["row chunks"])
    arguments = {"layout": "rows", "num_workers": 0, "storage_options": store.storage_options}
    program = f"import tensorgen; tensorgen.Samples('s3://bucket', 'x', **{arguments})"
    counts, store.latency = [], 0.3
    for ranks in 1, 3:
        monkeypatch.setenv("TENSORGEN_CACHE", str(tmp_path / f"index{ranks}"))
        store.log.clear()
        with ThreadPoolExecutor(ranks) as pool:
            folders = [tempfile.mkdtemp(dir=tmp_path) for _ in range(ranks)]
            list(pool.map(lambda folder: run_script(Path(folder), program), folders))
        counts.append(sum(request.size > 0 for request in store.log))
    assert counts[1] == counts[0] > 0


@pytest.mark.parametrize("kind", ["crops", "weights", "buckets", "balanced"])
def test_other_orders_give_what_a_local_copy_gives(store, kind):
    write_shards(store.folder)

    def batches(path, **options):
        samples = samples_of(path, "x", "y", Windows(3) if kind == "crops" else "rows", **options)
        if kind == "balanced":
            samples = samples.balanced(Field("y", bins=[20, 70]))
        elif kind != "buckets":
            samples = samples.draw(50, np.arange(100) if kind == "weights" else None)
        return run(samples, bucket_by="y" if kind == "buckets" else None), as_bytes(samples.__getitems__([3, 40]))

    assert batches("s3://bucket", storage_options=store.storage_options) == batches(store.folder)


def test_three_loaders_at_once_take_storage_options(store):
    write_shards(store.folder)
    loaders = Loader.train_valid_test("s3://bucket", storage_options=store.storage_options, num_workers=0)
    assert sorted(label for loader in loaders for label in labels(loader)) == list(range(100))


def test_the_documented_call_takes_keys_from_the_environment(store, tmp_path, monkeypatch, caplog):
    write_shards(store.folder / "shards")
    monkeypatch.chdir(tmp_path)
    for name, value in store.storage_options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    with documented("how-to/s3.md", "Train from S3")["loader"] as loader:
        assert labels(loader) == list(range(100))
    assert all("the-key-id" in request.headers["authorization"] for request in store.log)
    assert not caplog.records


def test_a_table_at_a_url_is_refused_without_its_query(store):
    paths = write_shards(store.folder)
    with pytest.raises(ConfigError, match="must be a local file") as raised:
        samples_of(paths, "x", Field(table=f"{store.address}/labels.csv?token=hunter2", column="a"))
    assert "hunter" not in str(raised.value)


def test_a_mix_of_many_parts_of_the_same_objects_warns_of_small_reads(store, caplog):
    write_shards(store.folder)
    samples = samples_of("s3://bucket", storage_options=store.storage_options)
    parts = [samples.select(np.arange(first, 100, 5)) for first in range(5)]
    with loader_of(Samples.mix(parts, [20] * 5), **READS | {"shuffle_buffer": 1000}) as loader:
        assert sorted(labels(loader)) == list(range(100))
    assert "in many small reads" in caplog.text
