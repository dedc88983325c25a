"""``convert`` under a launcher: the ranks share the shards, and rank 0 puts the store together."""

import contextlib

from loaderbench.catalog.summary import concerns
from loaderbench.harness.case import Case
from loaderbench.harness.measure.ranks import Ranks
from loaderbench.harness.runner import repack
from loaderbench.harness.runner.console import Console
from loaderbench.harness.runner.history import note_read, note_written
from loaderbench.harness.runner.indexing import catalog_for_all
from loaderbench.io import remote
from loaderbench.reports import units
from loaderbench.stores import parts
from loaderbench.stores.manifest import Manifest


def convert_together(
    ranks: Ranks, case: Case, folder: str, jobs: int | None, check: bool, console: Console
) -> Manifest:
    warnings: list[str] = []
    source, beat = catalog_for_all(ranks, console, case, warnings)[0], ranks.watchdog.beat
    for warning in (*warnings, *concerns(source.annotations, case.missing)):
        console.remark(f"Warning: {warning}")
    conversion = ranks.locally(f"looking at {folder}", lambda: repack.conversion_into(folder, source, case))
    cpus, requests = int(ranks.cpu_share()), 0 if source.is_local else remote.THREADS // len(ranks.neighbours)
    jobs = jobs or max(cpus, requests, 1)
    with contextlib.ExitStack() as held:

        def begin() -> Manifest | parts.Division:
            manifest = held.enter_context(repack.existing(folder))
            fingerprint = repack.fingerprint_of(conversion, console, beat)
            if manifest is not None:
                repack.require_up_to_date(manifest, fingerprint, folder, console)
                return manifest
            note_read(source)
            note_written(folder)
            estimate = conversion.estimated_bytes()
            console.remark(f"Writing about {units.size(estimate)} to {folder}, on {ranks.size} ranks")
            return parts.begin(conversion, folder, fingerprint, estimate)

        def write(plan: parts.Division) -> Manifest:
            with console.bar(
                f"Converting to {case.backend}, rank 0's share", len(source) // ranks.size, "samples"
            ) as bar:
                share = (ranks.rank, ranks.size, jobs, lambda samples: (bar.update(samples), beat()))
                ranks.together("converting", lambda: parts.write(conversion, plan, *share, repack.work_dir(case)))
            return ranks.first("finishing the store", lambda: parts.finish(plan, beat, repack.work_dir(case)))

        begun = ranks.first(f"claiming {folder}", begin)
        manifest = begun if isinstance(begun, Manifest) else write(begun)
    ranks.first("checking the store", lambda: repack.check_store(folder, conversion, check, console, beat))
    return manifest
