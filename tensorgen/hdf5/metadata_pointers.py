"""Finding the addresses in HDF5's metadata, so that what they lead to can be fetched early.

It knows the structures that HDF5 writes by default and with `libver="latest"`, with addresses of eight bytes. It checks
little, since a wrong address only wastes a request. Each function may raise `struct.error` if its bytes end too soon.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

#: Enough for a group's node, and for most object headers and roots of chunk indexes.
NODE_BYTES = 4096

_ADDRESS = struct.Struct("<Q")
_SUPERBLOCK = struct.Struct("<8sB")
#: For each version of the superblock, where it has the address of the root group.
_ROOT_ADDRESS_AT = {0: 64, 2: 36, 3: 36}
_CHECKSUM_BYTES = 4

# The types of an object header's messages.
_LINK_INFO, _LINK, _LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 0x02, 0x06, 0x08, 0x10, 0x11
_OLD_CHUNKED_LAYOUT, _NEW_CHUNKED_LAYOUTS = b"\x03\x02", (b"\x04\x02", b"\x05\x02")

# The structures of the default format.
#: An object header's version and size, and a message's type and size.
_OLD_HEADER, _OLD_MESSAGE = struct.Struct("<B7xI4x"), struct.Struct("<HH4x")
#: A B-tree node's signature, what it indexes, its level and its number of children. Its keys and children follow.
_TREE = struct.Struct("<4sBBH16x")
_OF_GROUP, _OF_CHUNKS, _CHILDREN_OF_CHUNK_NODE = 0, 1, 64
#: A symbol table node's signature and number of entries. Each entry has an object header's address second.
_SYMBOLS, _SYMBOL_BYTES = struct.Struct("<4s2xH"), 40
#: A local heap's signature, and the size and the address of its names.
_LOCAL_HEAP = struct.Struct("<4s4xQ8xQ")

# The structures of the newer format.
#: A message's type and size, without and with its creation order.
_NEW_MESSAGES = struct.Struct("<BHx"), struct.Struct("<BH3x")
#: A version 2 B-tree's signature, node size, record size and depth, and its root's address and number of records.
_NEW_TREE = struct.Struct("<4s2xIHH2xQH")
_NEW_NODE_PREFIX = 6
#: A fractal heap's signature, its blocks a row, and its root block's address and rows. A direct block has no rows.
_FRACTAL_HEAP = struct.Struct("<4s106xH20xQH")
_FIRST_BLOCK_AT, _FIRST_LINK_AT = 17, 21
#: A fixed array's signature, the size and the number of its entries, and their address.
_FIXED_ARRAY = struct.Struct("<4s2xBxQQ")
#: An extensible array's signature, and its index block's address. That block ends with so many addresses.
_EXTENSIBLE_ARRAY, _ADDRESSES_OF_INDEX_BLOCK = struct.Struct("<4s56xQ"), 31
# A super block's addresses follow a prefix. If it has n, each of its data blocks takes at most n times so many bytes.
_SUPER_BLOCK_PREFIX, _DATA_BLOCK_BYTES = 18, 512


class Pointer(NamedTuple):
    """Some bytes of metadata, and the function that finds the pointers in them."""

    address: int
    size: int = NODE_BYTES
    pointers_in: Callable[[bytes], Iterator[Pointer]] | None = None


def in_superblock(data: bytes) -> Iterator[Pointer]:
    signature, version = _SUPERBLOCK.unpack_from(data)
    if signature == b"\x89HDF\r\n\x1a\n" and version in _ROOT_ADDRESS_AT:
        yield object_header(_address(data, _ROOT_ADDRESS_AT[version]))


def object_header(address: int) -> Pointer:
    return Pointer(address, NODE_BYTES, _in_header)


def members_in(data: bytes) -> Iterator[Pointer]:
    """The object headers that a part of a group's list of members names, if `data` is one."""
    if data.startswith(b"SNOD"):
        for number in range(_SYMBOLS.unpack_from(data)[1]):
            yield object_header(_address(data, _SYMBOLS.size + number * _SYMBOL_BYTES + _ADDRESS.size))
    elif data.startswith(b"FHDB"):
        at = _FIRST_LINK_AT
        while (link := _hard_link(data, at)) is not None:
            address, at = link
            yield object_header(address)


def children_of(data: bytes) -> Iterator[Pointer]:
    """The nodes below a node of an index, if `data` is a whole node that can be understood without its parent."""
    signature = data[:4]
    if signature == b"TREE":
        yield from _in_old_node(data)
    elif signature == b"BTHD":
        yield from _in_new_tree(data)
    elif signature == b"FHIB":
        yield from map(Pointer, _last_addresses(data, (len(data) - _FIRST_BLOCK_AT) // _ADDRESS.size))
    elif signature == b"EAIB":
        yield from map(Pointer, _last_addresses(data, _ADDRESSES_OF_INDEX_BLOCK))
    elif signature == b"EASB":
        count = (len(data) - _SUPER_BLOCK_PREFIX - _CHECKSUM_BYTES) // _ADDRESS.size
        yield from (Pointer(address, count * _DATA_BLOCK_BYTES) for address in _last_addresses(data, count))


def _address(data: bytes, at: int) -> int:
    return int(_ADDRESS.unpack_from(data, at)[0])


def _number(data: bytes, at: int, size: int) -> int:
    return int.from_bytes(data[at : at + size], "little")


def _last_addresses(data: bytes, count: int) -> list[int]:
    """The addresses that lie just before a node's checksum."""
    return [_address(data, -_CHECKSUM_BYTES - back * _ADDRESS.size) for back in range(count, 0, -1)]


def _in_header(data: bytes) -> Iterator[Pointer]:
    version, size = _OLD_HEADER.unpack_from(data)
    if version == 1:
        yield from _in_messages(_OLD_MESSAGE, data[_OLD_HEADER.size : _OLD_HEADER.size + size])
    elif data.startswith(b"OHDR"):
        flags = data[5]
        has_times, has_attribute_limits, has_order = bool(flags & 0x20), bool(flags & 0x10), bool(flags & 0x04)
        size_at, size_bytes = 6 + 16 * has_times + 4 * has_attribute_limits, 1 << (flags & 0x03)
        messages = data[size_at + size_bytes :][: _number(data, size_at, size_bytes)]
        yield from _in_messages(_NEW_MESSAGES[has_order], messages)


def _in_messages(message: struct.Struct, data: bytes) -> Iterator[Pointer]:
    if data.startswith(b"OCHK"):
        data = data[4:-_CHECKSUM_BYTES]
    at = 0
    while at + message.size <= len(data):
        kind, size = message.unpack_from(data, at)
        body, at = data[at + message.size : at + message.size + size], at + message.size + size
        if kind == _CONTINUATION:
            address, length = struct.unpack_from("<QQ", body)
            yield Pointer(address, length, partial(_in_messages, message))
        elif kind == _SYMBOL_TABLE:
            tree, heap = struct.unpack_from("<QQ", body)
            yield Pointer(heap, _LOCAL_HEAP.size, _in_local_heap)
            yield Pointer(tree, NODE_BYTES, _in_old_node)
        elif kind == _LINK and (link := _hard_link(body, 0)) is not None:
            yield object_header(link[0])
        elif kind == _LINK_INFO:
            has_order = _number(body, 1, 1) & 0x01
            heap, tree = struct.unpack_from("<QQ", body, 2 + 8 * has_order)
            yield Pointer(heap, _FRACTAL_HEAP.size, _in_fractal_heap)
            yield Pointer(tree, _NEW_TREE.size, _in_new_tree)
        # Of a chunk index only the root, since the dataset may not be one that is wanted.
        elif kind == _LAYOUT and body.startswith(_OLD_CHUNKED_LAYOUT):
            yield Pointer(_address(body, len(_OLD_CHUNKED_LAYOUT) + 1))
        elif kind == _LAYOUT and body.startswith(_NEW_CHUNKED_LAYOUTS):
            yield Pointer(_address(body, -_ADDRESS.size), _EXTENSIBLE_ARRAY.size, _in_chunk_array)


def _hard_link(data: bytes, at: int) -> tuple[int, int] | None:
    """If a hard link lies here: the address that it leads to, and where it ends."""
    version, flags = _number(data, at, 1), _number(data, at + 1, 1)
    if version != 1 or flags & 0x08:  # Only other links state their type.
        return None
    has_order, has_character_set = bool(flags & 0x04), bool(flags & 0x10)
    length_at, length_bytes = at + 2 + 8 * has_order + has_character_set, 1 << (flags & 0x03)
    address_at = length_at + length_bytes + _number(data, length_at, length_bytes)
    return None if address_at > len(data) else (_address(data, address_at), address_at + _ADDRESS.size)


def _in_local_heap(data: bytes) -> Iterator[Pointer]:
    signature, size, address = _LOCAL_HEAP.unpack_from(data)
    if signature == b"HEAP":
        yield Pointer(address, size)


def _in_old_node(data: bytes) -> Iterator[Pointer]:
    """The nodes below a version 1 B-tree's node. For a tree of chunks, `data` must be the whole node and no more."""
    signature, indexed, level, count = _TREE.unpack_from(data)
    if signature != b"TREE" or (indexed == _OF_CHUNKS and not level):
        return
    key_bytes = _ADDRESS.size
    if indexed == _OF_CHUNKS:
        key_bytes = (len(data) - _TREE.size - _CHILDREN_OF_CHUNK_NODE * _ADDRESS.size) // (_CHILDREN_OF_CHUNK_NODE + 1)
    pointers_in = None if indexed != _OF_GROUP else _in_old_node if level else members_in
    for number in range(count if key_bytes > 0 else 0):
        address = _address(data, _TREE.size + key_bytes + number * (key_bytes + _ADDRESS.size))
        yield Pointer(address, max(len(data), NODE_BYTES), pointers_in)


def _in_fractal_heap(data: bytes) -> Iterator[Pointer]:
    signature, width, root, rows = _FRACTAL_HEAP.unpack_from(data)
    if signature == b"FRHP" and rows:
        yield Pointer(root, _FIRST_BLOCK_AT + rows * width * _ADDRESS.size + _CHECKSUM_BYTES, children_of)
    elif signature == b"FRHP":
        yield Pointer(root, NODE_BYTES, members_in)


def _in_chunk_array(data: bytes) -> Iterator[Pointer]:
    if data.startswith(b"FAHD"):
        _, entry_bytes, count, address = _FIXED_ARRAY.unpack_from(data)
        yield Pointer(address, min(count * entry_bytes, NODE_BYTES))
    elif data.startswith(b"EAHD"):
        yield Pointer(_EXTENSIBLE_ARRAY.unpack_from(data)[1])


class _NewTree(NamedTuple):
    """The sizes from which the places of the pointers in a version 2 B-tree's nodes follow."""

    node_bytes: int
    record_bytes: int

    def node(self, address: int, depth: int, records: int) -> Pointer:
        return Pointer(address, self.node_bytes, partial(self._in_node, depth, records) if depth else None)

    def _in_node(self, depth: int, records: int, data: bytes) -> Iterator[Pointer]:
        if not data.startswith(b"BTIN"):
            return
        # A pointer is an address, the child's number of records and, unless that is a leaf, the number below it.
        room = self.node_bytes - _NEW_NODE_PREFIX - _CHECKSUM_BYTES
        most_below = room // self.record_bytes
        count_bytes = _bytes_for(most_below)
        pointer_bytes = _ADDRESS.size + count_bytes
        for _ in range(depth - 1):
            most = (room - pointer_bytes) // (self.record_bytes + pointer_bytes)
            most_below = (most + 1) * most_below + most
            pointer_bytes = _ADDRESS.size + count_bytes + _bytes_for(most_below)
        for number in range(records + 1):
            at = _NEW_NODE_PREFIX + records * self.record_bytes + number * pointer_bytes
            yield self.node(_address(data, at), depth - 1, _number(data, at + _ADDRESS.size, count_bytes))


def _in_new_tree(data: bytes) -> Iterator[Pointer]:
    signature, node_bytes, record_bytes, depth, root, records = _NEW_TREE.unpack_from(data)
    if signature == b"BTHD" and record_bytes:
        yield _NewTree(node_bytes, record_bytes).node(root, depth, records)


def _bytes_for(number: int) -> int:
    return max(-(-number.bit_length() // 8), 1)
