"""A store's faults heal and change no byte, or end in an error that names them. None is taken for a bad sample."""

import itertools
import threading

import pytest

from support import STORAGES, as_bytes, labels, loader_of, run_script, samples_of, wait_for, write, write_shards, x_of
from tensorgen import DataError, Field

READS = {"read_size": 400, "shuffle_buffer": 4000}


def opened(store, *fields, **arguments):
    return loader_of("s3://bucket", *fields, storage_options=store.storage_options, **READS | arguments)


def stall(request):
    request.connection.recv(1)  # It returns once the client gives up.
    return request.reset()


FAULTS = {
    "throttling": lambda request: request.reply(429),
    "slow down": lambda request: request.reply(503, "<Error><Code>SlowDown</Code></Error>"),
    "500": lambda request: request.reply(500),
    "reset": lambda request: request.reset(),
    "short body": lambda request: "list-type" not in request.path and request.send_object(share=0.5),
    "stall": stall,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("validators", "range_status"), [(("ETag",), 206), ((), 206), (("ETag",), 200)])
def test_a_passing_fault_changes_nothing(store, fault, validators, range_status):
    write_shards(store.folder)
    store.validators, store.range_status, numbers = validators, range_status, itertools.count()
    store.intercept = lambda request: next(numbers) in (0, 2, 3, 7, 9) and FAULTS[fault](request)
    timeout = 1.2 if fault == "stall" else 60
    with opened(store, timeout=timeout) as loader, loader_of(store.folder) as local:
        assert as_bytes(loader) == as_bytes(local)
    assert next(numbers) > 10


def swallowing_errors(file, row):
    try:
        return file["x"][row]
    except Exception:
        return x_of([0])[0]


@pytest.mark.parametrize(
    ("fault", "x", "workers"),
    [("500", "x", 0), ("stall", "x", 1), ("reset", Field(read=swallowing_errors, shape=(4, 6)), 0)],
)
def test_an_outage_is_an_error_and_no_sample_is_skipped(store, fault, x, workers):
    write_shards(store.folder, rows=[3000])
    arguments = {"timeout": 1 + workers, "on_error": "skip", "max_errors": None, "num_workers": workers}
    with opened(store, x, "y", layout="rows", read_size="32KiB", shuffle_buffer="256KiB", **arguments) as loader:
        batches = iter(loader)
        delivered = labels([next(batches)])
        store.intercept = FAULTS[fault]
        with pytest.raises(DataError, match=r"s3://bucket/s0\.h5: the store could not be read for \d s"):
            delivered.extend(label for batch in batches for label in labels([batch]))
        assert delivered == list(range(len(delivered)))
        store.intercept, state = lambda _: False, loader.state_dict()
        loader.load_state_dict(state)
        assert delivered + labels(loader) == list(range(3000))


def test_an_outage_during_the_scan_leaves_no_file_out(store):
    write_shards(store.folder)
    store.intercept = lambda request: "s1.h5" in request.path and request.reply(502)
    with pytest.raises(DataError, match="status 502"):
        opened(store, timeout=0.3, on_error="skip")


@pytest.mark.parametrize("storage", ["contiguous", "h5py rows"])
@pytest.mark.parametrize("checks_conditions", [True, False])
def test_a_replaced_object_is_an_error(store, storage, checks_conditions):
    paths = write_shards(store.folder, rows=(40, 40), **STORAGES[storage])
    store.checks_conditions = checks_conditions
    with opened(store) as loader:
        paths[1].replace(paths[0])
        with pytest.raises(DataError, match=r"s3://bucket/s0\.h5: the file has changed since it was scanned"):
            list(loader)
    assert all("if-match" in request.headers for request in store.log[1:])


def test_a_removed_object_is_an_error_and_a_missing_one_follows_on_error(store):
    paths = write_shards(store.folder)
    urls = [f"{store.address}/bucket/{path.name}" for path in paths]
    with loader_of(urls) as loader:
        paths[0].unlink()
        with pytest.raises(DataError, match="has been removed since it was scanned"):
            list(loader)
    with pytest.raises(DataError, match=r"s0\.h5: the file does not exist"):
        samples_of(urls)
    assert len(samples_of(urls, on_error="skip")) == 60


@pytest.mark.parametrize(("content", "words"), [(b"", "empty"), (b"<html>Please log in</html>", "not an HDF5 file")])
def test_an_object_that_is_not_hdf5_is_named(store, content, words):
    (store.folder / "a.h5").write_bytes(content)
    with pytest.raises(DataError, match=words):
        samples_of(f"{store.address}/bucket/a.h5", "x")


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (
            lambda request: request.reply(403, "<Error><Code>AccessDenied</Code></Error>"),
            "access is denied.*AccessDenied",
        ),
        (lambda request: request.reply(401), "access is denied"),
        (lambda request: request.reply(400, "<Error><Code>ExpiredToken</Code></Error>"), "have expired"),
        (lambda request: request.reply(403, "<Message>Request has expired</Message>"), "signature have expired"),
        (lambda request: request.reply(301), "another region"),
        (lambda request: request.reply(418), "status 418"),
        (lambda request: request.send_object(honours_range=False), "does not honour Range requests"),
    ],
)
def test_a_refusal_is_named_at_once_whatever_on_error_says(store, answer, words):
    write_shards(store.folder)
    with opened(store, on_error="skip", max_errors=None) as loader:
        store.intercept = answer
        with pytest.raises(DataError, match=words):
            list(loader)
    with pytest.raises(DataError, match=words):
        samples_of("s3://bucket/s0.h5", on_error="skip", storage_options=store.storage_options)


def test_a_denied_listing_with_no_keys_names_the_ways_to_sign(store):
    store.intercept = lambda request: request.reply(403)
    with pytest.raises(DataError, match=r"not signed.*instance_credentials"):
        samples_of("s3://bucket/", storage_options={"endpoint": store.address})
    assert not any("authorization" in request.headers for request in store.log)


def test_a_program_ends_cleanly_with_requests_in_flight_and_refuses_a_fork(store, tmp_path):
    write(store.folder / "a.h5", x=x_of(range(4)))
    stalled = threading.Event()
    store.intercept = lambda request: "never" in request.path and (stalled.set() or stall(request))
    out, err = run_script(
        tmp_path,
        f"""
        import os, threading, urllib.request, tensorgen
        samples = tensorgen.Samples("{store.address}/bucket/a.h5", "x", layout="rows", num_workers=0)
        if not os.fork():
            try:
                samples[0]
            except tensorgen.DataError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        threading.Thread(target=tensorgen.Samples, args=["{store.address}/never.h5"], daemon=True).start()
        samples.values("x")
        """,
    )
    assert wait_for(stalled.is_set)
    assert 'multiprocessing_context="spawn"' in out
    assert "panic" not in err
