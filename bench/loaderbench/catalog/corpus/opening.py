"""Indexing a corpus, whatever its layout. It imports pyarrow, so it is loaded only once a corpus is found."""

import pyarrow as pa

from loaderbench.catalog.base import Catalog, Request, Tick
from loaderbench.catalog.corpus import finding, from_table, parquet, tars
from loaderbench.catalog.corpus.base import CorpusCatalog, version_of
from loaderbench.catalog.corpus.layouts import TABLES
from loaderbench.catalog.corpus.manifest import ManifestCatalog
from loaderbench.catalog.corpus.table import Indexing
from loaderbench.columns import StringArray
from loaderbench.errors import DataError, printable

LAYOUTS: list[type[Catalog]] = [ManifestCatalog, tars.TarCatalog, parquet.ParquetCatalog]


def open_corpus(sources: list[finding.Found], request: Request, tick: Tick) -> Catalog:
    indexing, paths, layouts = (
        Indexing(request, tick),
        [each.path for each in sources],
        {each.layout for each in sources},
    )
    if len(layouts) > 1:
        mixed = " and ".join(sorted(layouts))
        raise DataError(printable(f"{request.root} matches several layouts: {mixed}. Give a narrower pattern."))
    common = {"root": request.root, "depth": finding.depth_below_folder(request.root)}
    catalog: CorpusCatalog
    if layouts == {"tar"}:
        catalog = tars.catalog_of(paths, indexing, request.missing, **common)
    elif layouts == {"parquet"} and any(parquet.holds_files(path, indexing) for path in paths):
        catalog = parquet.catalog_of(paths, indexing, request.missing, **common)
    else:
        read = parquet.as_manifest if layouts == {"parquet"} else TABLES[sources[0].layout]
        catalog = from_table.catalog_of([read(path, indexing) for path in paths], indexing, request.missing, **common)
        catalog.settings["is_listed"] = not layouts & {"manifest", "Kaldi", "parquet"}
    files = sorted(set(indexing.files))
    catalog.lists["made from"] = StringArray(files)
    catalog.settings["version"] = version_of(sources, files)
    catalog.settings["reading"] = [request.reading.encoding, request.reading.rebase]
    pa.default_memory_pool().release_unused()
    return catalog
