"""The text of a URI: `scheme://authority/path?options`, and then `#` with any more of the path.

A URI that Raywake gives out ends in that `#` if it has options, so `f"{uri}/name"` names a file in it.
"""

import re
from typing import NamedTuple
from urllib.parse import quote

_SYNTAX = "%/:?&=@+,;!$*()"  # the rest, such as a space or a bracket, is part of a name
_SECRET_OPTION = re.compile(r"(sig|client_secret)=")
_KEYS = re.compile(r"^[^:@]*:.*@")


class Uri(NamedTuple):
    scheme: str
    authority: str
    path: str  # empty, or with its leading slash
    options: str

    @classmethod
    def parse(cls, text: str) -> "Uri":
        scheme, _, rest = text.partition("://")
        place, _, query = rest.partition("?")
        options, _, more = query.partition("#")
        authority, slash, path = (place.removesuffix("/") + more if more else place).partition("/")
        return cls(scheme, authority, slash + path, options)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}{self.options and f'?{self.options}#'}"

    def escaped(self) -> str:
        """As Arrow's parser takes it."""
        authority = quote(self.authority, safe=_SYNTAX + "[]")  # an IPv6 address is in brackets
        query = self.options and f"?{self.options}"
        return f"{self.scheme}://{authority}{quote(self.path + query, safe=_SYNTAX)}"

    def without_secrets(self) -> "Uri":
        options = (item for item in self.options.split("&") if not _SECRET_OPTION.match(item))
        return self._replace(authority=_KEYS.sub("", self.authority), options="&".join(options))


def without_options(location: str) -> str:
    return str(Uri.parse(location)._replace(options="")) if "://" in location else location
