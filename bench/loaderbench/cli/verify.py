"""Check every byte of a store against its checksums. The exit status is 0 if it is whole, and 1 if it is damaged.

loaderbench verify /nvme/packed"""

import argparse

from loaderbench.cli import complain
from loaderbench.errors import some
from loaderbench.harness.runner.console import Console
from loaderbench.io import remote
from loaderbench.reports import units

USAGE = "STORE"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE", help="a folder or a URL that convert wrote")


def execute(parsed: argparse.Namespace) -> int:
    from loaderbench.harness.runner.history import note_read
    from loaderbench.loading.opening import open_catalog
    from loaderbench.loading.stages.pipeline import Pipeline
    from loaderbench.observer import Collector, observing
    from loaderbench.stores.manifest import Damaged, damaged
    from loaderbench.stores.verify import changed_files, whole_manifest

    root, console = remote.absolute(parsed.store), Console()
    try:
        manifest = whole_manifest(root)
        if manifest.has_checksums:
            with console.bar("Verifying", manifest.file_count - 1, "files") as bar:
                if changed := changed_files(root, manifest, bar.update):
                    raise damaged(root, f"{units.counted(len(changed), 'file')} changed or went ({some(changed)})")
            note_read(open_catalog(root, missing="keep"))
            console.say(f"{parsed.store} is whole: all {units.size(manifest.bytes)} match their checksums.")
            return 0
        pipeline = Pipeline(open_catalog(root, missing="keep"), on_error="skip", observer=Collector())
        note_read(pipeline.catalog)
        with console.bar("Reading", manifest.samples, "samples") as bar, observing() as tally:
            for _ in pipeline.each():
                bar.update()
        if problems := tally.unreadable:
            raise damaged(root, f"{units.counted(len(problems), 'sample')} cannot be read. {problems[0].rstrip('.')}")
    except Damaged as error:
        complain(error)
        return 1
    console.say(
        f"Every sample of {parsed.store} can be read, but it has no checksums, so changed values would not show. "
        f"To get them: loaderbench convert STORE --backend {manifest.backend} --to NEW_FOLDER"
    )
    return 0
