"""`Field(where=)`: what a stored mask rules out is missing, as a sentinel is."""

import re
import shutil

import h5py
import numpy as np
import pytest

from support import assert_same, documented, loader_of, ragged, recipe, report, samples_of, write
from tensorgen import ConfigError, DataError, Field, Groups, Patches, Windows, ops

RNG = np.random.default_rng(0)
X = RNG.integers(1, 4, (12, 5, 3)).astype("f4")
MASKS = {"sample": RNG.random(12) < 0.7, "row": RNG.random((12, 5)) < 0.6, "value": RNG.random((12, 5, 3)) < 0.6}
ROWS = MASKS["row"]


def marked(values, mask, mark=-1):
    return np.where(mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim)), values, mark).astype(values.dtype)


def delivered(path, fields, **arguments):
    return loader_of(path, fields, **{"layout": "rows"} | arguments).arrays()[1][0]


@pytest.fixture
def path(tmp_path):
    with_sentinels = {f"x_{name}": marked(X, mask) for name, mask in MASKS.items()}
    return write(tmp_path / "a.h5", x=(X, {"chunks": (4, 5, 3), "compression": "gzip"}), **MASKS, **with_sentinels)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "steps",
    [
        {"missing": 9},
        {"standardize": "channels"},
        {"standardize": "sample"},
        {"standardize": "minmax", "missing": -1},
        {"standardize": "file"},
        {"classes": 4},
        {"missing": 9, "shape": (7, 2), "pad": 8},
        {"missing": 9, "part": np.s_[::-2, [2, 0]]},
        {"missing": 9, "part": np.s_[..., 1]},
        {"missing": 9, "ops": [ops.RandomCrop(3, padding=1), ops.RandomFlip(axis=0), ops.Transpose((1, 0))]},
    ],
    ids=str,
)
def test_it_gives_what_a_sentinel_gives(path, mask, steps):
    def everything(field):
        fields = {"x": field, "mask": field.mask(), "each": field.mask(2), "any": field.mask(0), "n": field.lengths()}
        with loader_of(path, fields, layout="rows", augment=True, batch_size=12) as loader:
            return list(loader), repr(loader.stats.fields), loader.samples.figures

    found, expected = everything(Field("x", where=mask, **steps)), everything(Field(f"x_{mask}", sentinel=-1, **steps))
    assert_same(found[0], expected[0])
    assert found[1:] == expected[1:]


def test_with_no_missing_the_values_stay_and_are_left_out_of_the_statistics(path):
    with loader_of(path, Field("x", where="row"), batch_size=12) as loader:
        assert_same(list(loader), [(X,)])
        summary = loader.stats.fields["x"]
    assert (summary.count, summary.missing) == (3 * ROWS.sum(), 3 * (~ROWS).sum())


def test_the_documented_jets_leave_out_their_padding(corpus, caplog):
    path = corpus / "ml" / "spanet_ttH.h5"
    names = documented("details/fields.md", "Stored masks", path=path)
    assert names["samples"].figures["jets"][0][0] == pytest.approx(83.7, abs=0.05)
    with h5py.File(path) as file:
        assert_same(names["samples"].values("mask"), file[names["real"]][()])
    assert not caplog.records


@pytest.mark.parametrize(
    "where",
    [
        "numbers",
        "column",
        Field("row", shape=(2,), dtype="f4", ops=ops.RandomFlip(axis=0)),
        Field("records", member="valid"),
        Field("value", part=np.s_[:, 0]),
        Field("bad", decode=np.logical_not),
        Field("codes", sentinel=-1),
        Field("codes", sentinel=-1).mask(),
        Field("codes", where="row"),
        Field("other", file=("a.h5", "b.h5")),
        Field(read=lambda file, row: file["row"][row]),
    ],
    ids=repr,
)
def test_any_field_may_be_the_mask(tmp_path, where):
    write(tmp_path / "b.h5", other=ROWS)
    masks = {
        "row": ROWS,
        "numbers": np.where(ROWS, 0.5, [0, np.nan, 0, np.nan, 0]),
        "column": ROWS[..., None],
        "records": np.rec.fromarrays([X[..., 0], ROWS], names="pt,valid"),
        "value": np.stack([ROWS, ~ROWS], axis=-1),
        "bad": ~ROWS,
        "codes": np.where(ROWS, 7, -1),
    }
    path = write(tmp_path / "a.h5", x=X, **masks)
    assert_same(delivered(path, Field("x", where=where, missing=-1)), marked(X, ROWS))


def test_it_covers_stacked_datasets_and_members(tmp_path):
    records = np.rec.fromarrays([X[..., 0], X[..., 1], ROWS], names="a,b,valid")
    path = write(tmp_path / "a.h5", a=X[..., 0], b=X[..., 1], valid=ROWS, bad=~ROWS, tracks=records)
    expected = marked(X[..., :2], ROWS)
    fields = [
        Field(["a", "b"], where="valid", missing=-1),
        Field("tracks", member=["a", "b"], where=Field("tracks", member="valid"), missing=-1),
        Field(["a", "b"], where="valid", missing=-1, part=np.s_[1:3]),
        Field(["a", "b"], where=Field(["valid", "bad"]), missing=-1),
        "valid",
    ]
    by_column = marked(X[..., :2], np.stack([ROWS, ~ROWS], axis=-1))
    assert_same(delivered(path, fields), [expected, expected, expected[:, 1:3], by_column, ROWS])


def test_a_mask_may_fit_the_part_and_not_the_whole(tmp_path):
    path = write(tmp_path / "a.h5", x=X.swapaxes(1, 2), valid=ROWS)
    expected = marked(X[..., 1], ROWS)
    assert_same(delivered(path, Field("x", part=1, where="valid", missing=-1)), expected)
    own_part = Field("x", part=np.s_[1, :2], where=Field("valid", part=np.s_[:2]), missing=-1)
    assert_same(delivered(path, own_part), expected[:, :2])


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_it_covers_ragged_rows_and_groups(tmp_path, on_error):
    lengths = [5, 5, 5, 1, 5, 5, 0, 5, 5, 5, 5, 5]
    rows, masks = ([each[row, :length] for row, length in enumerate(lengths)] for each in (X[..., 0], ROWS))
    real = ROWS & (np.arange(5) < np.array(lengths)[:, None])
    field = Field("x", where="valid", shape=(5,), missing=-1, pad=-1)
    expected = [marked(X[..., 0], real), real, np.array(lengths)]
    fields = [field, field.mask(), field.lengths()]
    path = write(tmp_path / "a.h5", x=ragged(rows), valid=ragged(masks, "u1"))
    assert_same(delivered(path, fields, on_error=on_error), expected)
    datasets = {f"{name}": each for n in range(12) for name, each in ((f"{n}__x", rows[n]), (f"{n}__valid", masks[n]))}
    assert_same(
        delivered(write(tmp_path / "b.h5", **datasets), fields, layout=Groups("/"), on_error=on_error), expected
    )


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "steps",
    [{"shape": (None, 3)}, {"shape": (4, 3), "missing": 9, "pad": 8}, {"shape": (None, 3), "standardize": "file"}],
    ids=str,
)
def test_samples_of_many_lengths_give_what_a_sentinel_gives(tmp_path, mask, steps):
    datasets = {}
    for row, (x, valid, same) in enumerate(zip(X, MASKS[mask], marked(X, MASKS[mask]), strict=True)):
        rows = slice(row % 6)
        datasets |= {
            f"{row}__x": x[rows],
            f"{row}__valid": valid[rows] if valid.ndim else valid,
            f"{row}__same": same[rows],
        }
    path, results = write(tmp_path / "a.h5", **datasets), []
    for field in Field("x", where="valid", **steps), Field("same", sentinel=-1, **steps):
        fields = {"mask": field.mask(), "each": field.mask(2), "n": field.lengths(), "x": field}
        with loader_of(path, fields, layout=Groups("/")) as loader:
            ((batch,),) = loader
            if len(steps) == 1:  # What is missing stays as it is stored.
                batch["x"] = batch["x"] * batch["each"]
            results.append((batch, repr(loader.stats.fields)))
    assert_same(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_a_path_is_cut_into_rows_as_its_field_is(tmp_path):
    path = write(tmp_path / "a.h5", x=[1, 2, 3, 4], valid=[1, 0, 0, 1], ends=[3, 3, 4], whole=[1, 1, 0])
    fields = [Field("x", row_ends="ends", where=where, shape=(3,), missing=9) for where in ("valid", Field("whole"))]
    by_value, by_row = delivered(path, fields)
    assert by_value.tolist() == [[1, 9, 9], [0, 0, 0], [4, 0, 0]]
    assert by_row.tolist() == [[1, 2, 3], [0, 0, 0], [9, 0, 0]]


def test_columns_that_are_taken_by_name_need_a_mask_that_is_too(tmp_path):
    anndata = pytest.importorskip("anndata")
    cells = anndata.AnnData(X[:, :, 0], layers={"valid": ROWS})
    cells.write_h5ad(tmp_path / "a.h5ad")
    genes = list(cells.var_names[::-1])
    with pytest.raises(ConfigError, match="features="):
        samples_of(tmp_path / "a.h5ad", Field("X", features=genes, where="layers/valid"))
    cured = Field("X", features=genes, where=Field("layers/valid", features=genes), missing=-1)
    assert_same(delivered(tmp_path / "a.h5ad", cured), marked(X[:, :, 0], ROWS)[:, ::-1])


def test_a_ragged_mask_of_another_length_fails_its_sample(tmp_path):
    path = write(tmp_path / "a.h5", x=ragged([np.ones(2), np.ones(3)]), valid=ragged([[1, 0], [1]], "u1"))
    field = Field("x", where="valid", shape=(None,))
    assert loader_of(path, field, on_error="skip", max_errors=1).arrays()[0] == ["a:0"]
    with pytest.raises(DataError, match=r"shape \(3,\).*mask 'valid', of \(1,\)"):
        delivered(path, field)


@pytest.mark.parametrize("pad", [False, True, "edge"])
@pytest.mark.parametrize("offsets", [None, range(1, 4), 2])
@pytest.mark.parametrize("as_field", [str, Field])
def test_it_follows_the_rows_of_a_window(path, pad, offsets, as_field):
    found, expected = (
        delivered(path, [field, field.mask(2)], layout=Windows(3, pad=pad))
        for field in (
            Field("x", where=as_field("row"), offsets=offsets, missing=9),
            Field("x_row", sentinel=-1, offsets=offsets, missing=9),
        )
    )
    assert_same(found, expected)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("offsets", [None, range(1, 3), 2])
@pytest.mark.parametrize("layout", [Windows(2, axis=1), Windows(2, across_files=True)], ids=["axis", "across_files"])
def test_it_follows_a_later_axis_of_time_and_a_series(path, layout, offsets, mask):
    paths = [path, shutil.copy(path, path.with_name("b.h5"))]
    fields = Field("x", where=mask, offsets=offsets, missing=-1), Field(f"x_{mask}", offsets=offsets)
    assert_same(*delivered(paths, fields, layout=layout))


def test_an_episode_s_one_flag_covers_any_rows_of_its_windows(tmp_path):
    paths = [write(tmp_path / f"{valid}.h5", x=[1, 2, 3], valid=valid) for valid in (0, 1)]
    field = Field("x", where="valid", offsets=[1, 2], missing=9)
    assert delivered(paths, field, layout=Windows(1)).tolist() == [[9, 9], [2, 3]]


@pytest.mark.parametrize("layout", ["rows", Windows(5)])
def test_a_mask_of_the_whole_file_covers_each_row(tmp_path, layout):
    path = write(tmp_path / "a.h5", x=X, sea=ROWS[0], same=marked(X, np.tile(ROWS[0], (12, 1))))
    found, same = delivered(path, [Field("x", where=Field("sea", axis=None), missing=-1), "same"], layout=layout)
    assert_same(found, same)


@pytest.mark.parametrize("channel_axis", [0, 2])
def test_it_covers_each_channel_of_a_patch(tmp_path, channel_axis):
    x, same = (np.moveaxis(each, 2, channel_axis) for each in (X, marked(X, ROWS)))
    path = write(tmp_path / "a.h5", x=x, valid=ROWS, same=same)
    found, same = delivered(path, [Field("x", where="valid", missing=-1), "same"], layout=Patches((3, 3)))
    assert_same(found, same)


def test_values_and_balanced_use_it(tmp_path):
    path = write(tmp_path / "a.h5", y=[0, 1, 7, 1, 7, 1], known=[1, 1, 0, 1, 0, 1])
    label = Field("y", where="known", classes=2, one_hot=False)
    samples = samples_of(path, {"label": label})
    assert samples.values("label").tolist() == samples.values(label).tolist() == [0, 1, -1, 1, -1, 1]
    assert samples.balanced("label", length=4).values("y").tolist() == [0, 1, 0, 1]
    unmasked = samples_of(path, Field("y", standardize=True))
    assert unmasked.values(Field("y", where="known", standardize=True))[0] == pytest.approx(-np.sqrt(3))


def test_values_with_no_mask_fail_unless_the_mask_says_what_is_meant(tmp_path):
    paths = [write(tmp_path / "a.h5", x=X, valid=ROWS, y=X), write(tmp_path / "b.h5", y=X)]
    field = Field("x", where="valid", missing=-1)
    assert_same(delivered(paths, [field, "y"])[0], np.concatenate([marked(X, ROWS), np.full_like(X, -1)]))
    paths[1] = write(tmp_path / "c.h5", x=X)
    with pytest.raises(DataError, match=r"valid.*c\.h5.*missing=True"):
        delivered(paths, field)
    with pytest.raises(DataError, match=r"c\.h5"):
        samples_of(paths, Field("x", where="valid"))
    cured = Field("x", where=Field("valid", missing=True), missing=-1)
    assert_same(delivered(paths, cured), np.concatenate([marked(X, ROWS), X]))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (3, "path of a stored mask"),
        (np.ones(5, bool), "path of a stored mask"),
        ("valdi", "valdi"),
        ("short", r"\(5, 3\) float32, and its mask 'short' is \(3,\) bool"),
        ("text", "flags or numbers"),
        (Field("valid").lengths(), "must give flags"),
        (Field("valid", classes=2), "must give flags"),
    ],
)
def test_what_is_no_mask_is_refused(tmp_path, where, message):
    path = write(tmp_path / "a.h5", x=X, valid=ROWS, short=ROWS[:, :3], text=ROWS.astype("S5"))
    with pytest.raises(ConfigError, match=message):
        samples_of(path, Field("x", where=where, missing=0))


def test_workers_the_cache_and_a_saved_state_keep_it(path):
    field, settings = Field("x", where="row", missing=-1), {"batch_size": 4, "shuffle": True, "layout": "rows"}
    with loader_of(path, field, "x_row", num_workers=1, cache_size="1MiB", **settings) as loader:
        for x, same in [*loader, *loader]:
            assert_same(x, same)
        state = loader.state_dict()
    loader_of(path, field, "x_row", **settings).load_state_dict(state)
    with pytest.raises(ConfigError, match="where=row"):
        loader_of(path, Field("x", missing=-1), "x_row", **settings).load_state_dict(state)


def test_the_commands_take_it(path, tmp_path, capfd):
    source = recipe(
        tmp_path, f"return Samples({str(path)!r}, Field('x', where='row', missing=-1), 'x_row', 'rows', num_workers=0)"
    )
    assert report(capfd, "check", source, "--workers", 0)["ok"]
    found = report(capfd, "repack", source, "--output", tmp_path / "out", "--workers", 0)
    assert "masked by 'row'" in found["baked_in"][0]
    assert_same(*delivered(tmp_path / "out", ["x", "x_row"]))


@pytest.mark.parametrize("layout", ["rows", Windows(2)])
def test_the_cure_for_a_map_that_lacks_the_axis_of_levels_covers_each_level(tmp_path, layout):
    land = np.array([True, False, True])
    path = write(tmp_path / "a.h5", x=X, land=land)
    with pytest.raises(ConfigError, match=re.escape("decode=lambda m: m[None]")):
        samples_of(path, Field("x", where=Field("land", axis=None)), layout=layout)
    field = Field("x", where=Field("land", axis=None, decode=lambda m: m[None]), missing=-1)
    assert_same(delivered(path, field, layout=layout), np.where(land, delivered(path, "x", layout=layout), -1))
