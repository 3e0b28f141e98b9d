"""A damaged checkpoint is named and set aside, and the job resumes from the one before."""

import json
import random
import shutil

import pytest
from checkpoint_jobs import STORED, WEIGHTS, errors_of, names_in, run, run_job, train

import ringmend

PAGE = 4096
BALLAST = 1_200_000  # So that a file has more than one checksum.


def flip_bit(generator, path, _older):
    data = bytearray(path.read_bytes())
    data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
    path.write_bytes(data)


def overwrite_page(generator, path, _older):
    data = bytearray(path.read_bytes())
    start = generator.randrange(0, len(data), PAGE)
    length = len(data[start : start + PAGE])
    data[start : start + length] = generator.choice([bytes(length), generator.randbytes(length)])
    path.write_bytes(data)


def truncate(generator, path, _older):
    data = path.read_bytes()
    path.write_bytes(data[: generator.choice([0, len(data) - 1, generator.randrange(len(data))])])


def extend(generator, path, _older):
    path.write_bytes(path.read_bytes() + generator.randbytes(generator.randint(1, PAGE)))


def remove(_generator, path, _older):
    path.unlink()


def take_from_the_older(_generator, path, older):
    (counterpart,) = older.glob(path.name[:4] + "*")
    shutil.copy(counterpart, path)


def swap(generator, path, _older):
    other = generator.choice(sorted(set(path.parent.iterdir()) - {path}))
    data = other.read_bytes()
    other.write_bytes(path.read_bytes())
    path.write_bytes(data)


def edit_the_index(generator, path, _older):
    path = path.with_name("ringmend.json")
    index = json.loads(path.read_bytes())
    rows = index["chunks"]
    row = generator.choice(rows)
    match generator.randrange(4):
        case 0:
            rows.remove(row)
        case 1:
            row[6] += 1
        case 2:
            row[3] = [offset + 1 for offset in row[3]]
        case 3:
            index[generator.choice(["step", "ranks"])] += generator.choice([-1, 1])
    path.write_text(json.dumps(index))


DAMAGES = [flip_bit] * 3 + [overwrite_page, truncate, extend, remove, swap, edit_the_index]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def resume_after_each_damage(original, folder, damages, seeds, ballast):
    """`original` has two checkpoints. Returns how many runs went back to the older one."""
    older, newest = sorted(original.iterdir())
    step = int(newest.name[-1])

    def main():
        fallbacks = 0
        with ringmend.init() as group:
            for seed in seeds:
                generator = random.Random(seed)
                damage = generator.choice(damages)
                if group.rank == 0:
                    shutil.rmtree(folder, ignore_errors=True)
                    shutil.copytree(original, folder)
                    path = generator.choice(sorted((folder / newest.name).iterdir()))
                    damage(generator, path, older)
                    damaged = contents(folder / newest.name)
                group.barrier()
                outer = {"group": group, "sizes": [1 + seed % 2]}
                result = train(folder, step + 1, ballast=ballast, outer=outer)
                if group.rank == 0:
                    case = f"seed {seed}: {damage.__name__} in {path.name}: {result}"
                    assert result.weight == WEIGHTS[step + 1], case
                    if result.steps == [step]:
                        changed = {name for name, _ in damaged.items() ^ contents(newest).items()}
                        if changed and ballast:  # Format 1 has other bytes that nothing reads.
                            assert changed == {".metadata"}, case
                            assert "but torch's loader cannot read it" in result.messages[0], case
                        continue
                    fallbacks += 1
                    (aside,) = folder.glob(f"{newest.name}.damaged-*")
                    assert result.steps == [step - 1, step], case
                    assert f"{folder}/{newest.name} is damaged: " in result.messages[0], case
                    assert contents(aside) == damaged, case
                    assert contents(folder / older.name) == contents(older), case
        return fallbacks

    return run_job(main, 2)[0]


def test_500_kinds_of_damage_to_the_newest_checkpoint(tmp_path, is_long):
    run(tmp_path / "original", 2, size=2, save_every=1, ballast=BALLAST)
    damages, count = [*DAMAGES, take_from_the_older], 500 if is_long else 100
    fallbacks = sum(
        resume_after_each_damage(
            tmp_path / "original", tmp_path / "run", damages, range(i, i + 100), BALLAST
        )
        for i in range(0, count, 100)
    )
    assert fallbacks > count / 2


def test_damage_to_format_1_is_found_by_its_zip_checksums_and_its_index(tmp_path, is_long):
    run(tmp_path / "original", 1, size=2)
    shutil.copytree(STORED / "format-1", tmp_path / "original", dirs_exist_ok=True)
    seeds = range(200 if is_long else 50)
    assert (
        resume_after_each_damage(tmp_path / "original", tmp_path / "run", DAMAGES, seeds, 0)
        > len(seeds) / 3
    )


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_a_job_does_not_start_anew_when_its_only_checkpoint_is_damaged(tmp_path, stored):
    shutil.copytree(STORED / stored, tmp_path, dirs_exist_ok=True)
    (path,) = (tmp_path / "step-2").glob("__1_*")
    path.write_bytes(path.read_bytes()[:100])
    for _ in range(2):
        (error,) = errors_of(tmp_path, 3, size=1)
        assert (
            f"no checkpoint is whole: {tmp_path}/step-2 is damaged: {path.name} has 100 bytes"
            in error
        )
    assert names_in(tmp_path) == ["step-2"]
