"""A case's figures, from its epochs."""

from collections.abc import Iterable
from statistics import fmean, median

from loaderbench.observer import FileCounts
from loaderbench.results import stats
from loaderbench.results.schema import CaseResult, Epoch, Freshness, RankEpoch, RankSummary, Summary

UTILIZATION_MARK = 0.9  # MLPerf Storage's pass mark
COLD_BELOW, WARM_ABOVE = 0.05, 0.95
_FITS_SHARE = 0.8  # of the memory; the rest is for the workers
NOISY_SPAN = 2  # an interval's upper end over its lower
_CLEARLY_FASTER = 1.2  # beyond an interval, for a single short epoch
_GROWTH_BYTES = 24e6  # in an epoch; less is an allocator settling in
_TREND_POINTS = 4  # the fewest that show whether growth levels off
_LEVELLED_OFF = 0.1  # of the growth, in its second half
_LAGGING_BELOW = 0.85  # of the other ranks' median rate
_PLAINLY_LAGGING, _PLAIN_BATCHES = 0.6, 8  # so far behind over so many batches is no noise, even in one epoch


def fits_in_memory(size: float, memory: float) -> bool:
    """Whether a dataset of this size stays in the page cache from one epoch to the next."""
    return size < _FITS_SHARE * memory


def epoch_rate(epoch: Epoch) -> float:
    """Return an epoch's samples/s: all samples over the slowest rank's time.

    A rank that was cut short counts as if it had finished its share at the same pace. Otherwise the fast
    ranks would make up for a slow one, which they cannot do in training.
    """
    samples, seconds = 0.0, 0.0
    for rank in epoch.ranks:
        whole = rank.assigned or max(other.samples + other.unreadable for other in epoch.ranks)
        scale = whole / (rank.samples + rank.unreadable) if rank.cut and rank.samples else 1
        samples += rank.samples * scale
        seconds = max(seconds, rank.seconds * scale)
    return samples / seconds


def rates(case: CaseResult) -> list[float]:
    return [epoch_rate(epoch) for epoch in case.timed]


def is_noisy(case: CaseResult) -> bool:
    """Whether the interval of a case's rate is too wide to base advice on."""
    interval = case.summary and case.summary.samples_per_s_ci95
    return bool(interval and interval[1] > NOISY_SPAN * interval[0])


def beats(case: CaseResult, other: CaseResult, confidence: float = 0.95, lead: float = 1.0) -> bool:
    """Whether a case is surely over ``lead`` times as fast. Where either is noisy, it must lead by more than that."""
    paired = case.config.ranks == other.config.ranks
    interval = stats.ratio(rates(case), rates(other), paired, confidence).interval
    return bool(interval and interval[0] > (NOISY_SPAN if is_noisy(case) or is_noisy(other) else lead))


def gain_of_reading_again(case: CaseResult) -> float | None:
    """Return how many times as fast a case's second read was as its first, if that is beyond the noise."""
    if not (summary := case.summary):
        return None
    low, high = summary.samples_per_s_ci95 or (summary.samples_per_s, summary.samples_per_s)
    if case.reread and (again := epoch_rate(case.reread)) > _CLEARLY_FASTER * high:
        return again / summary.samples_per_s
    if case.first_read and low > _CLEARLY_FASTER * (first := epoch_rate(case.first_read)):
        return summary.samples_per_s / first
    return None


def is_cold_in_name_only(case: CaseResult) -> bool:
    """Whether a case was meant to be cold, but read what a cache below the page cache may have held."""
    return case.cache == "cold" and case.summary is not None and case.summary.freshness != "first read"


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _own_rate(rank: RankEpoch) -> float | None:
    busy = rank.seconds - rank.sync_seconds
    return rank.samples / busy if rank.samples and busy > 0 else None


def _lags(rank: int, epochs: list[Epoch]) -> bool:
    shares = []
    for epoch in epochs:
        others = [rate for r in epoch.ranks if r.rank != rank and r.steady and (rate := _own_rate(r))]
        if others and epoch.ranks[rank].steady and (own := _own_rate(epoch.ranks[rank])):
            shares.append(own / median(others))
    if not shares:
        return False
    share = stats.mean(shares)
    plain = max(shares) < _PLAINLY_LAGGING and sum(epoch.ranks[rank].batches for epoch in epochs) >= _PLAIN_BATCHES
    return plain or (share.value < _LAGGING_BELOW and share.excludes(1))


def _rank_summary(rank: int, case: CaseResult) -> RankSummary:
    runs = [epoch.ranks[rank] for epoch in case.timed]
    own = [rate for run in runs if (rate := _own_rate(run))]
    busy = [run.utilization for run in runs if run.utilization]
    waits = [run.wait_histogram for run in runs]
    return RankSummary(
        rank=rank,
        samples=round(fmean(run.samples for run in runs)),
        samples_per_s=stats.mean(own).value if own else None,
        wait_p50=stats.percentile(waits, 0.5),
        wait_p99=stats.percentile(waits, 0.99),
        utilization=stats.mean(busy).value if busy else None,  # averaged as the rate is, so that the two agree
        cpu_cores=fmean(run.cpu_cores for run in runs),
        peak_pss_bytes=max(epoch.ranks[rank].pss_bytes or 0 for epoch in case.epochs) or None,
        lagging=_lags(rank, case.timed),
    )


def _freshness(case: CaseResult) -> Freshness:
    if case.cache == "cold" and case.storage and case.storage.just_written:
        return "just written"
    return "first read" if all(epoch.draw is not None for epoch in case.timed) else "read again"


def _requests_a_sample(case: CaseResult, runs: list[RankEpoch]) -> float | None:
    """Return the requests for a sample: as counted where a server was asked or shards were cached, else by layout."""
    counted = sum(run.requests - run.retries for run in runs) or sum(run.cache_misses for run in runs)
    if counted:
        return counted / sum(run.samples for run in runs)
    return case.storage.requests_a_sample if case.storage else None


def _cache(case: CaseResult) -> tuple[str, float | None]:
    """Return the cache state that was reached, and the resident share of the epoch and rank furthest from the aim."""
    shares = [r.resident_share for epoch in case.timed for r in epoch.ranks if r.resident_share is not None]
    if not shares:
        return "unknown", None
    if case.cache == "cold":
        is_in_servers_cache = case.storage and not case.storage.on_disk and _freshness(case) != "first read"
        return "cold" if max(shares) < COLD_BELOW and not is_in_servers_cache else "not cold", max(shares)
    return "warm" if min(shares) > WARM_ABOVE else "not warm", min(shares)


def _growth(case: CaseResult) -> int | None:
    """Return the bytes that a worker gains in an epoch, if it does so in each and is not just filling its buffers."""
    if case.storage and case.storage.shards:  # a worker's cache of shards is meant to grow
        return None
    for rank in range(len(case.epochs[0].ranks)):
        series = [epoch.ranks[rank].worker_heaps for epoch in case.epochs]
        gains = [heaps[-1] - heaps[0] for heaps in series if len(heaps) > 1]  # workers may end with the epoch
        longest = max(series, key=len)  # the warm-up is sampled throughout
        if len(longest) >= _TREND_POINTS:
            middle = longest[(len(longest) - 1) // 2]  # rounded down, as the last two may be only a moment apart
            goes_on = longest[-1] - middle >= _LEVELLED_OFF * (longest[-1] - longest[0])
        else:
            goes_on = len(gains) > 1
        if goes_on and min(gains) > _GROWTH_BYTES:
            return int(median(gains))
    return None


def summarize(case: CaseResult) -> Summary:
    epochs = case.timed
    runs = [run for epoch in epochs for run in epoch.ranks]
    rate = stats.mean(rates(case))
    samples = sum(run.samples for run in runs)
    padded = sum(run.padded_bytes for run in runs)
    first_batch = median(max(run.first_batch_seconds for run in epoch.ranks) for epoch in epochs)
    projected = any(run.cut for run in runs) or case.measured_samples != case.dataset_samples
    projected |= any(epoch.draw is not None for epoch in epochs)
    projected |= case.dataset_samples is None and bool(case.config.max_samples)
    epoch_seconds: float | None
    if not projected:
        epoch_seconds = stats.mean([max(run.wall_seconds for run in epoch.ranks) for epoch in epochs]).value
    else:
        epoch_seconds = first_batch + case.dataset_samples / rate.value if case.dataset_samples else None
    ranks = [_rank_summary(rank, case) for rank in range(len(epochs[0].ranks))]
    waits = [run.wait_histogram for run in runs]
    cache_state, resident_share = _cache(case)
    used, lookups = sum(run.bytes_used for run in runs), sum(run.cache_hits + run.cache_misses for run in runs)
    # Ranks can fetch each other's bytes, so the two counts are compared only as totals.
    fetched = max(sum(run.bytes_read for run in runs), sum(run.disk_bytes for run in runs))
    decoded = FileCounts()
    for run in epochs[-1].ranks:
        decoded.add(run.decoded)
    return Summary(
        samples_per_s=rate.value,
        samples_per_s_ci95=rate.interval,
        utilization=min((rank.utilization for rank in ranks if rank.utilization is not None), default=None),
        bytes_per_s=rate.value * sum(run.bytes_read for run in runs) / samples,
        audio_seconds_per_s=rate.value * sum(run.audio_seconds for run in runs) / samples,
        epoch_seconds=epoch_seconds,
        projected=projected,
        steady=all(run.steady for run in runs),
        first_batch_seconds=first_batch,
        wait_p50=stats.percentile(waits, 0.5),
        wait_p99=stats.percentile(waits, 0.99),
        padding_share=1 - sum(run.payload_bytes for run in runs) / padded if padded else None,
        padding_saved=_mean(run.padding_saved for run in runs),
        repeated=sum(run.repeated for run in epochs[-1].ranks),
        read_amplification=fetched / used if used else None,
        cache_hit_rate=sum(run.cache_hits for run in runs) / lookups if lookups else None,
        requests_per_s=rate.value * sum(run.requests for run in runs) / samples or None,
        request_p50=stats.percentile([run.request_histogram for run in runs], 0.5),
        request_p99=stats.percentile([run.request_histogram for run in runs], 0.99),
        retries=sum(run.retries for run in runs),
        requests_a_sample=_requests_a_sample(case, runs),
        freshness=_freshness(case),
        cache_state=cache_state,
        resident_share=resident_share,
        decoded=decoded,
        cpu_cores=sum(rank.cpu_cores for rank in ranks),
        peak_pss_bytes=sum(rank.peak_pss_bytes or 0 for rank in ranks) or None,
        worker_growth_bytes=_growth(case),
        ranks=ranks,
    )
