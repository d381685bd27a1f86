"""The vocabulary of structure names. A name has a canonical form and a role only if it is listed here in full."""

import re
from itertools import product

_LV, _RV = ((short, f"{side} ventricle", f"{side} ventricular") for short, side in (("LV", "left"), ("RV", "right")))
_CAVITY = ("cavity", "blood", "blood pool", "blood cavity", "chamber", "lumen", "endo", "endocardium")
_MYOCARDIUM = ("myo", "myocardium", "wall", "muscle")


def _combine_names(organs: tuple[str, ...], parts: tuple[str, ...]) -> list[str]:
    """Return each part of each organ, as in "LV wall", "wall LV" and "wall of the LV"."""
    forms = ("{0} {1}", "{1} {0}", "{1} of {0}", "{1} of the {0}")
    return [form.format(organ, part) for organ, part, form in product(organs, parts, forms)]


def _list_chamber_names(organs: tuple[str, ...]) -> list[str]:
    return [*organs[:2], f"heart {organs[1]}", *_combine_names(organs, _CAVITY)]


#: By canonical name: the role, and the synonyms.
_VOCABULARY: dict[str, tuple[str, list[str]]] = {
    "lv": ("lv", ["LVC", "LVBP", "heart ventricle left", *_list_chamber_names(_LV)]),
    "rv": ("rv", ["RVC", "RVBP", "heart ventricle right", *_list_chamber_names(_RV)]),
    "myocardium": ("myocardium", ["myo", "MLV", "LVM", "heart myocardium", *_combine_names(_LV, _MYOCARDIUM)]),
    "la": ("atrium", ["heart atrium left", *_list_chamber_names(("LA", "left atrium", "left atrial"))]),
    "ra": ("right_atrium", ["heart atrium right", *_list_chamber_names(("RA", "right atrium", "right atrial"))]),
    "aorta": ("vessel", ["AO", "ascending aorta"]),
    "descendingaorta": ("vessel", []),
    "thoracicaorta": ("vessel", []),
    "aorticarch": ("vessel", []),
    "pulmonaryartery": ("vessel", ["PA", "MPA", "main pulmonary artery", "pulmonary trunk"]),
    "leftpulmonaryartery": ("vessel", ["LPA"]),
    "rightpulmonaryartery": ("vessel", ["RPA"]),
    "pulmonaryveins": ("vessel", ["pulmonary vein"]),
    "coronaryartery": ("vessel", ["coronary arteries"]),
    "venacava": ("vessel", []),
    "svc": ("vessel", ["superior vena cava"]),
    "ivc": ("vessel", ["inferior vena cava"]),
}


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_.,()-]", "", name.lower()) or name


_CANONICAL_NAMES = {
    _normalize_name(synonym): canonical for canonical, (_, synonyms) in _VOCABULARY.items() for synonym in synonyms
}


def get_canonical_name(name: str) -> str:
    """Return the key that `name` shares with its synonyms. Case and separators are ignored, in unlisted names too."""
    normalized = _normalize_name(name)
    return _CANONICAL_NAMES.get(normalized, normalized)


def get_role(name: str) -> str | None:
    """Return the role of `name`: "lv", "rv", "myocardium", "atrium" (left), "right_atrium", "vessel" or None."""
    return _VOCABULARY.get(get_canonical_name(name), (None,))[0]
