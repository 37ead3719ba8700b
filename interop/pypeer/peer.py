"""An RC peer on a plain socket, written from docs/wire.md.

    peer.py HOST BASE_PORT QPN OWN_QPN PSN ADDRESS KEY

It writes, reads, adds, swaps and sends to the QP, checking the answers, and then
serves the QP from its own memory until GOODBYE. That memory starts at address 0,
has the key 7, and takes each SEND at its start.
"""

import socket
import struct
import sys

HEADER = struct.Struct(">BBHIIHBx")
GREETING = struct.Struct(">HBBB3xIIIIQQ16x")
SEND_ONLY, WRITE_FIRST, WRITE_ONLY, READ = 0x04, 0x06, 0x0A, 0x0C
READ_RESP_FIRST, READ_RESP_MIDDLE, READ_RESP_LAST, READ_RESP_ONLY = 0x0D, 0x0E, 0x0F, 0x10
ACK, ATOMIC_ACK, COMPARE_SWAP, FETCH_ADD = 0x11, 0x12, 0x13, 0x14
NAK, START, GOODBYE = 0xC0, 0xC2, 0xC3
ENDS_SEND_OR_WRITE = (0x02, 0x03, 0x04, 0x05, 0x08, 0x09, 0x0A, 0x0B)
MAX_PAYLOAD, OWN_KEY = 1 << 20, 7


class Peer:
    def __init__(self, host: str, base: int, qpn: int, own_qpn: int) -> None:
        self.socket = socket.create_connection((host, base + (qpn >> 14)), source_address=(host, 0))
        self.input = self.socket.makefile("rb")
        self.memory = bytearray(4 << 20)
        self.sent = self.acked = self.served = self.start = 0
        self.response = b""
        self.socket.sendall(b"TCPV\1\0\0\0" + GREETING.pack(GREETING.size, 1, 1, 0, 0, own_qpn, qpn, 1, 0x5E55, 0))
        preamble, length = self.input.read(8), self.input.read(2)
        answer = self.input.read(int.from_bytes(length, "big") - 2)
        if preamble[:4] != b"TCPV" or answer[2] != 1:
            raise ConnectionError("the QP did not accept us")

    def send(self, opcode: int, msn: int, extension: bytes = b"", payload: bytes = b"", offset: int = 0, flags: int = 0) -> None:
        header = HEADER.pack(opcode, flags, msn % 65536, offset, len(payload), self.served % 65536, len(extension))
        self.socket.sendall(header + extension + payload)

    def request(self, opcode: int, extension: bytes = b"", payload: bytes = b"") -> bytes:
        self.response = b""
        self.send(opcode, self.sent, extension, payload, flags=1)
        self.sent += 1
        while self.acked != self.sent % 65536:
            if not self.step():
                raise ConnectionError("the QP said goodbye")
        return self.response

    def step(self) -> bool:
        """Handles one frame, and returns whether the session goes on."""
        opcode, _, msn, offset, length, self.acked, size = HEADER.unpack(self.input.read(HEADER.size))
        extension, payload = self.input.read(size), self.input.read(length)
        if opcode == NAK:
            raise ConnectionError(f"request {msn} was refused for reason {extension[0]}")
        if READ_RESP_FIRST <= opcode <= ATOMIC_ACK and opcode != ACK:
            self.response += extension + payload
            self.acked = (msn + (opcode >= READ_RESP_LAST)) % 65536
        elif opcode not in (ACK, START, GOODBYE):
            self.serve(opcode, extension, payload, offset)
        return bool(opcode != GOODBYE)

    def serve(self, opcode: int, extension: bytes, payload: bytes, offset: int) -> None:
        if offset == 0:
            self.start, key = struct.unpack_from(">QI", extension) if opcode >= WRITE_FIRST else (0, OWN_KEY)
            if key != OWN_KEY:
                self.send(NAK, self.served, b"\2\0\0\0")
                raise PermissionError("the QP used a wrong key")
        if opcode == READ:
            self.answer(bytes(self.memory[self.start :][: int.from_bytes(extension[12:], "big")]))
        elif opcode in (COMPARE_SWAP, FETCH_ADD):
            value, compare = struct.unpack_from(">QQ", extension, 12)
            (old,) = struct.unpack_from("=Q", self.memory, self.start)
            new = (old + value) % 2**64 if opcode == FETCH_ADD else value if old == compare else old
            struct.pack_into("=Q", self.memory, self.start, new)
            self.send(ATOMIC_ACK, self.served, struct.pack(">Q", old))
        else:
            self.memory[self.start + offset : self.start + offset + len(payload)] = payload
            if opcode not in ENDS_SEND_OR_WRITE:
                return
        self.served += 1
        self.send(ACK, 0)

    def answer(self, data: bytes) -> None:
        for offset in range(0, len(data) or 1, MAX_PAYLOAD):
            first, last = offset == 0, offset + MAX_PAYLOAD >= len(data)
            opcode = ((READ_RESP_MIDDLE, READ_RESP_LAST), (READ_RESP_FIRST, READ_RESP_ONLY))[first][last]
            self.send(opcode, self.served, payload=data[offset : offset + MAX_PAYLOAD], offset=offset)


def main() -> None:
    base, qpn, own_qpn, psn, address, key = map(int, sys.argv[2:])
    peer, text = Peer(sys.argv[1], base, qpn, own_qpn), b"written by a socket"
    peer.send(START, 0, struct.pack(">I", psn))
    peer.request(WRITE_ONLY, struct.pack(">QII", address + 8, key, len(text)), text)
    answers = [
        peer.request(READ, struct.pack(">QII", address + 8, key, len(text))),
        peer.request(FETCH_ADD, struct.pack(">QIQQ", address, key, 40, 0)),
        peer.request(COMPARE_SWAP, struct.pack(">QIQQ", address, key, 42, 40)),
    ]
    if answers != [text, struct.pack(">Q", 0), struct.pack(">Q", 40)]:
        raise ValueError(f"wrong answers: {answers}")
    peer.request(SEND_ONLY, payload=b"your turn")
    while peer.step():
        pass


if __name__ == "__main__":
    main()
