"""Answers and addresses that a download does not take, though the server would give them."""

import ipaddress
import posixpath
import re
import socket
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any
from urllib.parse import unquote, urlsplit

from shardgen.errors import InvalidRowError, shown

# Those that img2dataset obeys, and `none`, which stands for noindex.
OPT_OUTS = {"noai", "noimageai", "noindex", "noimageindex", "none"}
DIRECTIVES_WITH_VALUES = ("max-snippet", "max-image-preview", "max-video-preview", "unavailable_after")
GONE = re.compile(
    r"removed|deleted|unavailable|not ?available|not ?found|no ?(image|photo|picture)|placeholder|missing|expired"
    r"|hotlink\w*|^404$"
)
# What else a card's name may say. With any other word, it is a picture's own name, as in missing-dog-poster.jpg.
CARD_WORDS = re.compile(
    r"image|img|photo|picture|pic|video|media|file|content|default|error|card|small|medium|large|thumb(nail)?|is|no"
    r"|has|been|was|available|[a-z]{1,2}|\d+"
)
NAT64 = ipaddress.ip_network("64:ff9b::/96")


class PrivateAddressError(Exception):
    pass


def require_public(address: str) -> None:
    ip: Any = ipaddress.ip_address(address)
    if ip.version == 6:  # it may stand for an IPv4 address
        ip = ip.ipv4_mapped or ip.sixtofour or (ipaddress.ip_address(ip.packed[-4:]) if ip in NAT64 else ip)
    if not ip.is_global or ip.is_multicast:
        raise PrivateAddressError


def public_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """For a connector, which calls this with the very address that it is about to connect to."""
    family, kind, protocol, _, address = address_info
    require_public(address[0])
    return socket.socket(family, kind, protocol)


def require_no_opt_out(tags: Sequence[str], user_agent: str, kind: str) -> None:
    """`tags` are the values of X-Robots-Tag. Each may start with the name of the one crawler that it is for."""
    for tag in map(str.lower, tags):
        crawler, colon, rest = tag.partition(":")
        if colon and "," not in crawler and crawler.strip() not in DIRECTIVES_WITH_VALUES:
            tag = rest if crawler.strip() in ("*", "shardgen", *re.split(r"[\s/;()]+", user_agent.lower())) else ""
        if found := OPT_OUTS & set(map(str.strip, tag.split(","))):
            raise InvalidRowError(
                "media_opted_out",
                f"the {kind}'s server sends X-Robots-Tag: {min(found)}; if you have the right, add --ignore-robots",
            )


def require_no_placeholder(asked: str, target: str, kind: str) -> None:
    """Hosts redirect a deleted picture to a card that says so, whose name says so too."""
    if _names_a_card(target) and not _names_a_card(asked):
        raise InvalidRowError("media_not_found", f"{kind} {shown(asked)} is gone: it redirects to {shown(target)}")


def _names_a_card(url: str) -> bool:
    """By its file's name, or by its folder's."""
    *folders, stem = posixpath.splitext(unquote(urlsplit(url).path).lower())[0].split("/")
    for name in [stem, *filterfalse(str.isdecimal, folders[-1:])]:
        rest, count = GONE.subn(" ", " ".join(re.findall(r"[a-z]+|\d+", name)))
        if count and all(map(CARD_WORDS.fullmatch, rest.split())):
            return True
    return False
