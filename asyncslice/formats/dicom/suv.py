"""The factors that turn PET values into standardised uptake values (SUV) by body weight.

The rules are those of QIBA's vendor-neutral SUV calculation.
"""

import math
import re
from collections.abc import Sequence
from datetime import date

from pydicom.dataset import Dataset
from pydicom.tag import Tag

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.elements import code, items, numbers, private_code
from asyncslice.formats.dicom.values import ACTIVITY, COUNTS

_HOUR, _DAY = 3600, 86400
_TIME = re.compile(r"(\d\d):?(\d\d)?:?(\d\d(?:\.\d*)?)?")
_GE_SCAN_START = ("GEMS_PETD_01", 0x0009, 0x0D)
_PHILIPS_TO_SUV = ("Philips PET Private Group", 0x7053, 0x00)
_PHILIPS_TO_ACTIVITY = ("Philips PET Private Group", 0x7053, 0x09)
# No dose is this small in Bq, and no patient this heavy in kg: they were entered in MBq and grams.
_LEAST_BECQUERELS, _MOST_KILOGRAMS = 1e4, 1000
_MOST_HALF_LIVES = 10
_EARLIEST_START = 600  # Seconds. A dynamic scan begins before the injection.


class _UnusableError(ValueError):
    """Why a header gives no SUV, as the end of a sentence."""


def suv_factors(name: str, unit: str | None, headers: Sequence[Dataset]) -> list[float]:
    """For each file of a series whose values are in `unit`, what to multiply them by."""
    try:
        if unit == COUNTS and (factors := _private_factors(headers, _PHILIPS_TO_SUV)):
            return factors
        if unit == COUNTS and (factors := _private_factors(headers, _PHILIPS_TO_ACTIVITY)):
            return [a * b for a, b in zip(factors, _activity_factors(headers), strict=True)]
        if unit == ACTIVITY:
            return _activity_factors(headers)
        raise _UnusableError(f"its values are in {unit}, not in Bq/ml") if unit else _lacks("Units")
    except ValueError as error:
        cause = error if isinstance(error, _UnusableError) else f"a tag is invalid ({error})"
        raise ConversionError(
            f"{name} cannot be given as SUV: {cause}. Export it again with its dose and weight in "
            "Bq/ml, or leave the patient out with --skip-errors."
        ) from error


def _private_factors(headers: Sequence[Dataset], element: tuple[str, int, int]) -> list[float]:
    factors = [float(private_code(header, *element) or 0) for header in headers]
    return factors if all(factor > 0 for factor in factors) else []


def _activity_factors(headers: Sequence[Dataset]) -> list[float]:
    weight = _positive(headers[0], "PatientWeight")
    grams = weight if weight >= _MOST_KILOGRAMS else weight * 1000
    drugs = items(headers[0], "RadiopharmaceuticalInformationSequence")
    if not drugs:
        raise _lacks("RadiopharmaceuticalInformationSequence")
    dose = _positive(drugs[0], "RadionuclideTotalDose")
    becquerels = dose * 1e6 if dose < _LEAST_BECQUERELS else dose
    return [grams / becquerels * 2**decay for decay in _half_lives_passed(headers, drugs[0])]


def _half_lives_passed(headers: Sequence[Dataset], drug: Dataset) -> list[float]:
    """For each file, from the injection to the moment for which its values hold."""
    correction = code(headers[0], "DecayCorrection")
    if correction == "ADMIN":
        return [0.0] * len(headers)
    half_life = _positive(drug, "RadionuclideHalfLife")
    # Anonymisers shift some dates and not others, so dates count only where days may have passed.
    clock = _Clock(drug, uses_dates=half_life * _MOST_HALF_LIVES > 2 * _DAY)
    if enhanced := code(headers[0], "DecayCorrectionDateTime"):
        moments = [clock.seconds(enhanced[:8], enhanced[8:])] * len(headers)
    elif correction == "START":
        moments = [_scan_start(headers, clock, half_life)] * len(headers)
    elif correction == "NONE":
        moments = [_mean_count_time(header, clock, half_life) for header in headers]
    else:
        raise _lacks("DecayCorrection")
    if not -_EARLIEST_START < min(moments) <= max(moments) < _MOST_HALF_LIVES * half_life:
        raise _UnusableError(
            f"its times put the scan {moments[0] / _HOUR:.3g} hours after the injection"
        )
    return [moment / half_life for moment in moments]


class _Clock:
    """Counts seconds from the injection."""

    def __init__(self, drug: Dataset, uses_dates: bool) -> None:
        self._uses_dates = uses_dates
        self._injection = 0.0
        stamp = code(drug, "RadiopharmaceuticalStartDateTime")
        time = code(drug, "RadiopharmaceuticalStartTime")
        if uses_dates and not stamp[8:]:
            raise _lacks("RadiopharmaceuticalStartDateTime")
        if not (time or stamp[8:]):
            raise _lacks("RadiopharmaceuticalStartTime")
        self._injection = self.seconds(stamp[:8], stamp[8:] if uses_dates else time or stamp[8:])

    def seconds(self, day: str, time: str) -> float:
        """Without dates, a scan may begin a little before the injection, or after midnight."""
        if not (match := _TIME.match(time)):
            raise ValueError(f"the time {time!r}")
        hours, minutes, seconds = map(float, match.groups("0"))
        passed = hours * _HOUR + minutes * 60 + seconds - self._injection
        if self._uses_dates:
            return passed + date.fromisoformat(day).toordinal() * _DAY
        return (passed + _HOUR) % _DAY - _HOUR

    def read(self, header: Dataset, event: str) -> float:
        """When the "Series" or the "Acquisition" began."""
        for keyword in (f"{event}Time", f"{event}Date") if self._uses_dates else (f"{event}Time",):
            if not code(header, keyword):
                raise _lacks(keyword)
        return self.seconds(code(header, f"{event}Date"), code(header, f"{event}Time"))


def _scan_start(headers: Sequence[Dataset], clock: _Clock, half_life: float) -> float:
    """The series' time, unless a later reconstruction has overwritten that with its own."""
    timed = [header for header in headers if code(header, "AcquisitionTime")]
    if not timed:
        return clock.read(headers[0], "Series")
    earliest = min(timed, key=lambda header: clock.read(header, "Acquisition"))
    acquired = clock.read(earliest, "Acquisition")
    if _has_original_series_time(earliest, clock):
        return clock.read(earliest, "Series")
    if stamp := private_code(earliest, *_GE_SCAN_START):
        return clock.seconds(stamp[:8], stamp[8:])
    offset = numbers(earliest, "FrameReferenceTime")
    if offset and numbers(earliest, "ActualFrameDuration"):
        # The export may lack the first bed position.
        return min(acquired, _mean_count_time(earliest, clock, half_life) - offset[0] / 1000)
    return acquired


def _has_original_series_time(header: Dataset, clock: _Clock) -> bool:
    """Whether the series began just before its first acquisition, and not on a later day."""
    series_day, acquisition_day = code(header, "SeriesDate"), code(header, "AcquisitionDate")
    if not code(header, "SeriesTime") or series_day > acquisition_day > "":
        return False
    return -1 < clock.read(header, "Acquisition") - clock.read(header, "Series") < _HOUR


def _mean_count_time(header: Dataset, clock: _Clock, half_life: float) -> float:
    """The moment within a frame at which the decaying activity equals its mean."""
    rate = math.log(2) / half_life
    decay = rate * _positive(header, "ActualFrameDuration") / 1000
    return clock.read(header, "Acquisition") + math.log(decay / -math.expm1(-decay)) / rate


def _positive(dataset: Dataset, keyword: str) -> float:
    values = numbers(dataset, keyword)
    if not (values and 0 < values[0] < math.inf):
        raise _lacks(keyword)
    return values[0]


def _lacks(keyword: str) -> _UnusableError:
    return _UnusableError(f"it lacks the tag {keyword} {Tag(keyword)}")
