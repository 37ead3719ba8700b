-- A Wireshark dissector for tcpverbs. Try it with: tshark -X lua_script:tcpverbs.lua -r FILE
-- It needs each connection from its start, and cannot see inside those that use a key.

local proto = Proto("tcpverbs", "RDMA verbs over TCP")
proto.prefs.ports = Pref.range("TCP ports", "24000-26047", "The value of TCPVERBS_PORTS", 65535)

local range = { "address", "key", "total" }
local atomic = { "address", "key", "value", "compare" }
local piece = { "address", "key", "serial" }
local opcodes = { -- the name, and the fields of the extension
	[0x00] = { "SEND_FIRST", { "total" } }, [0x01] = { "SEND_MIDDLE" }, [0x02] = { "SEND_LAST" },
	[0x03] = { "SEND_LAST_IMM", { "imm" } }, [0x04] = { "SEND_ONLY" }, [0x05] = { "SEND_ONLY_IMM", { "imm" } },
	[0x06] = { "WRITE_FIRST", range }, [0x07] = { "WRITE_MIDDLE" }, [0x08] = { "WRITE_LAST" },
	[0x09] = { "WRITE_LAST_IMM", { "imm" } }, [0x0A] = { "WRITE_ONLY", range },
	[0x0B] = { "WRITE_ONLY_IMM", { "address", "key", "total", "imm" } }, [0x0C] = { "READ", range },
	[0x0D] = { "READ_RESP_FIRST" }, [0x0E] = { "READ_RESP_MIDDLE" }, [0x0F] = { "READ_RESP_LAST" },
	[0x10] = { "READ_RESP_ONLY" }, [0x11] = { "ACK" }, [0x12] = { "ATOMIC_ACK", { "value" } },
	[0x13] = { "COMPARE_SWAP", atomic }, [0x14] = { "FETCH_ADD", atomic },
	[0x16] = { "SEND_LAST_INV", { "key" } }, [0x17] = { "SEND_ONLY_INV", { "key" } },
	[0x1D] = { "ATOMIC_WRITE", { "address", "key", "value" } },
	[0x64] = { "DATAGRAM", { "qkey", "src_qpn" } }, [0x65] = { "DATAGRAM_IMM", { "qkey", "src_qpn", "imm" } },
	[0xC0] = { "NAK", { "reason", "rnr_timer", "cause" } }, [0xC1] = { "READY" }, [0xC2] = { "START", { "psn" } },
	[0xC3] = { "GOODBYE" }, [0xC4] = { "CM" }, [0xC5] = { "SELECT", { "srq" } }, [0xC6] = { "PROBE" },
	[0x1C] = { "FLUSH", atomic }, [0xC7] = { "GAP" }, [0xC8] = { "PIECE", piece }, [0xC9] = { "READ_RESP_PIECE", piece },
}
local opcode_names = {}
for code, entry in pairs(opcodes) do opcode_names[code] = entry[1] end
local kinds = { "RC", "UC", "UD", "CM", "probe", "XRC" }
local verdicts = { [0] = "offered", "accepted", "not yet", "gone", "wrong peer", "not admitted" }
local reasons = { [0] = "no receive", "invalid request", "access denied", "bad receive", "wrong PSN" }
local causes = { "no such key", "another domain's key", "key lacks the right", "outside the region", "memory unmapped",
	"qp_access_flags lack the right", "too long", "misaligned", "too many reads", "path MTUs differ" }
local cm_types = { "request", "reply", "ready", "reject", "disconnect" }

local fields, sizes, all = {}, {}, {}
local function field(name, title, size, style, names)
	local kind = ({ [1] = "uint8", [2] = "uint16", [4] = "uint32", [8] = "uint64" })[size]
	fields[name], sizes[name] = ProtoField[kind]("tcpverbs." .. name, title, style or base.DEC, names), size
	all[#all + 1] = fields[name]
end
field("version", "Version", 1)
field("tls", "Key", 1, base.DEC, { [0] = "none", "TLS follows" })
field("kind", "Kind", 1, base.DEC, kinds)
field("verdict", "Verdict", 1, base.DEC, verdicts)
field("features", "Features", 4, base.HEX)
field("src_qpn", "Sender's QP", 4, base.HEX)
field("dst_qpn", "Receiver's QP", 4, base.HEX)
field("epoch", "Epoch", 4)
field("session", "Sender's session", 8, base.HEX)
field("peer_session", "Receiver's session", 8, base.HEX)
field("request_msn", "Expects request", 2)
field("response_msn", "Expects response", 2)
field("request_offset", "Offset in that request", 4)
field("response_offset", "Offset in that response", 4)
field("opcode", "Opcode", 1, base.HEX, opcode_names)
field("flags", "Flags", 1, base.HEX)
field("msn", "MSN", 2)
field("offset", "Offset", 4)
field("length", "Length", 4)
field("ack", "Ack", 2)
field("address", "Address", 8, base.HEX)
field("key", "Key", 4, base.HEX)
field("total", "Message length", 4)
field("value", "Value", 8)
field("compare", "Compare", 8)
field("imm", "Immediate", 4, base.HEX)
field("qkey", "Q_Key", 4, base.HEX)
field("psn", "PSN", 4)
field("serial", "Serial", 4)
field("srq", "SRQ", 4, base.HEX)
field("reason", "Reason", 1, base.DEC, reasons)
field("cause", "Cause", 1, base.DEC, causes)
field("rnr_timer", "RNR timer", 1)
field("cm_type", "CM message", 1, base.DEC, cm_types)
local payload = ProtoField.bytes("tcpverbs.payload", "Payload")
all[#all + 1] = payload
proto.fields = all

local function add(tree, bytes, at, names)
	for _, name in ipairs(names) do
		tree:add(fields[name], bytes(at, sizes[name]))
		at = at + sizes[name]
	end
end

local stream, source_port = Field.new("tcp.stream"), Field.new("tcp.srcport")
local keyed, receivers = {}, {} -- by TCP stream, and by its direction
function proto.init() keyed, receivers = {}, {} end
local function direction() return stream().value .. "/" .. source_port().value end

local function preamble(bytes, tree)
	add(tree, bytes, 4, { "version", "tls" })
	return "Preamble"
end

local function greeting(bytes, tree)
	add(tree, bytes, 2, { "version", "kind", "verdict" })
	add(tree, bytes, 8, { "features", "src_qpn", "dst_qpn", "epoch", "session", "peer_session",
		"request_msn", "response_msn", "request_offset", "response_offset" })
	receivers[direction()] = bytes(16, 4):uint()
	return ("Greeting (%s, %s)"):format(kinds[bytes(3, 1):uint()] or "?", verdicts[bytes(4, 1):uint()] or "?")
end

local function frame(bytes, tree)
	local name, extension = table.unpack(opcodes[bytes(0, 1):uint()])
	local start = 16 + bytes(14, 1):uint()
	add(tree, bytes, 0, { "opcode", "flags", "msn", "offset", "length", "ack" })
	add(tree, bytes, 16, extension or {})
	if bytes:len() > start then tree:add(payload, bytes(start)) end
	if name == "CM" then
		if bytes:len() == start then return "CM probe" end
		add(tree, bytes, start, { "cm_type" })
		return "CM " .. (cm_types[bytes(start, 1):uint()] or "?")
	end
	local words, at, length = { name, bytes(name == "ACK" and 12 or 2, 2):uint() }, 16, bytes:len() - start
	if receivers[direction()] then words[#words + 1] = ("QP=%#x"):format(receivers[direction()]) end
	for _, part in ipairs(extension or {}) do
		local value = sizes[part] <= 4 and bytes(at, sizes[part]):uint()
		if part == "key" then words[#words + 1] = ("key=%#x"):format(value) end
		if part == "total" then length = value end
		if part == "reason" then words[#words + 1] = "[" .. (reasons[value] or "?") .. "]" end
		if part == "cause" and causes[value] then words[#words + 1] = "[" .. causes[value] .. "]" end
		at = at + sizes[part]
	end
	if length > 0 then words[#words + 1] = "len=" .. length end
	return table.concat(words, " ")
end

-- Says what starts at the beginning of bytes, and its length, or else nothing. The three cannot be
-- mistaken for each other: no opcode is "T", and SEND_FIRST's flags are never a greeting's length.
local function identify(bytes)
	if bytes:len() < 8 then return frame end
	if bytes(0, 4):string() == "TCPV" then return preamble, 8 end
	if bytes(0, 2):uint() >= 56 and bytes(0, 2):uint() < 256 then return greeting, bytes(0, 2):uint() end
	if not opcodes[bytes(0, 1):uint()] then return end
	if bytes:len() < 16 then return frame end
	local length = bytes(8, 4):uint()
	if length <= 2 ^ 20 and bytes(15, 1):uint() == 0 then return frame, 16 + bytes(14, 1):uint() + length end
end

function proto.dissector(tvb, info, root)
	local at, seen = 0, {}
	info.cols.protocol = "tcpverbs"
	while at < tvb:len() do
		local rest = tvb(at):tvb()
		local dissect, length = identify(rest)
		if not dissect or keyed[stream().value] and dissect ~= preamble then
			seen[#seen + 1] = keyed[stream().value] and "Encrypted" or "Not at the start of a frame"
			break
		end
		if not length or length > rest:len() then
			info.desegment_offset, info.desegment_len = at, length and length - rest:len() or DESEGMENT_ONE_MORE_SEGMENT
			break
		end
		local bytes = rest(0, length):tvb()
		local tree = root:add(proto, bytes())
		seen[#seen + 1] = dissect(bytes, tree)
		tree:append_text(", " .. seen[#seen])
		if dissect == preamble and bytes(5, 1):uint() % 2 == 1 then keyed[stream().value] = true end
		at = at + length
	end
	if #seen > 0 then info.cols.info = table.concat(seen, ", ") end
	return tvb:len()
end

local ports = DissectorTable.get("tcp.port")
ports:add(proto.prefs.ports, proto)
function proto.prefs_changed()
	ports:remove_all(proto)
	ports:add(proto.prefs.ports, proto)
end

-- The TCP option, which needs no earlier packet of its connection.
local option = Proto("tcpverbs_option", "tcpverbs TCP option")
local of = {
	opcode = ProtoField.uint8("tcpverbs_option.opcode", "Opcode", base.HEX, opcode_names),
	msn = ProtoField.uint16("tcpverbs_option.msn", "MSN"),
	offset = ProtoField.uint32("tcpverbs_option.offset", "Offset of the segment's payload in its message"),
	header = ProtoField.uint8("tcpverbs_option.header", "Bytes of the frame's header in this segment"),
}
option.fields = of
local tcp_options, tcp_sequence = Field.new("tcp.options"), Field.new("tcp.seq_raw")

function option.dissector(_, _, root)
	local all, at = tcp_options() and tcp_options().range, 0
	while all and at + 16 <= all:len() do
		if all(at, 1):uint() == 1 then
			at = at + 1
		elseif all(at, 4):uint() ~= 0xFD107476 then
			at = at + math.max(all(at + 1, 1):uint(), 2)
		else
			local tree = root:add(option, all(at, 16))
			local past_header = (tcp_sequence().value - all(at + 12, 4):uint()) % 2 ^ 32 - all(at + 11, 1):uint()
			tree:add(of.opcode, all(at + 4, 1))
			tree:add(of.msn, all(at + 5, 2))
			tree:add(of.offset, all(at + 7, 4), all(at + 10, 1):uint() * 2 ^ 24 + all(at + 7, 3):uint() + math.max(past_header, 0))
			tree:add(of.header, all(at + 11, 1), math.max(-past_header, 0))
			return
		end
	end
end
register_postdissector(option)
