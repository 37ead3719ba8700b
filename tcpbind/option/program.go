package option

import (
	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
)

// The places of fields in struct bpf_sock_ops.
const (
	ctxOp, ctxArgument, ctxFlags, ctxSndUna, ctxDataSegsOut  = 0, 4, 84, 108, 152
	ctxBytesAcked, ctxSocket, ctxData, ctxDataEnd, ctxLength = 176, 184, 192, 200, 208
)

// Its operations, and the flag that asks for the last two.
const (
	opDialled, opAccepted, opReserve, opWrite = 4, 5, 14, 15
	wantsHeaders                              = 1 << 6
)

// program returns the sockops program. Only our sockets have a value in marks: 0, or once they are
// a QP's, one more than the index of their table.
func program(marks, tables *ebpf.Map) asm.Instructions {
	const ctx, table, op = asm.R6, asm.R7, asm.R8
	code := asm.Instructions{
		asm.Mov.Reg(ctx, asm.R1),
		asm.LoadMem(asm.R2, ctx, ctxSocket, asm.DWord),
		asm.JEq.Imm(asm.R2, 0, "done"),
		asm.LoadMapPtr(asm.R1, marks.FD()), asm.Mov.Imm(asm.R3, 0), asm.Mov.Imm(asm.R4, 0),
		asm.FnSkStorageGet.Call(),
		asm.JEq.Imm(asm.R0, 0, "done"),
		asm.LoadMem(op, ctx, ctxOp, asm.Word),
		asm.JEq.Imm(op, opReserve, "segment"),
		asm.JEq.Imm(op, opWrite, "segment"),
		asm.JLT.Imm(op, opDialled, "done"),
		asm.JGT.Imm(op, opAccepted, "done"),
		asm.Mov.Reg(asm.R1, ctx), asm.LoadMem(asm.R2, ctx, ctxFlags, asm.Word), asm.Or.Imm(asm.R2, wantsHeaders),
		asm.FnSockOpsCbFlagsSet.Call(),
		asm.Ja.Label("done"),

		asm.LoadMem(asm.R1, asm.R0, 0, asm.Word).WithSymbol("segment"),
		asm.Sub.Imm(asm.R1, 1), asm.StoreMem(asm.RFP, -4, asm.R1, asm.Word),
		asm.LoadMapPtr(asm.R1, tables.FD()), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, -4),
		asm.FnMapLookupElem.Call(),
		asm.JEq.Imm(asm.R0, 0, "done"),
		asm.Mov.Reg(table, asm.R0), asm.Mov.Reg(asm.R1, ctx),
		asm.FnGetSocketCookie.Call(), // a closed socket can outlive its claim to the table
		asm.LoadMem(asm.R1, table, tableCookie, asm.DWord),
		asm.JNE.Reg(asm.R0, asm.R1, "done"),

		// The kernel makes no call for a segment with no room at all, so those show only in its count.
		asm.LoadMem(asm.R1, ctx, ctxDataSegsOut, asm.Word), asm.LoadMem(asm.R2, table, tableCounted, asm.Word),
		asm.StoreMem(table, tableCounted, asm.R1, asm.Word),
		asm.LoadMem(asm.R3, table, tableHadRoom, asm.Word),
		asm.JNE.Imm(asm.R3, 0, "counted"),
		asm.LoadMem(asm.R3, table, tableNoRoom, asm.Word), asm.Add.Reg32(asm.R3, asm.R1), asm.Sub.Reg32(asm.R3, asm.R2),
		asm.StoreMem(table, tableNoRoom, asm.R3, asm.Word),
		asm.Sub.Imm(op, opReserve).WithSymbol("counted"),
		asm.StoreMem(table, tableHadRoom, op, asm.Word),
		asm.JNE.Imm(op, 0, "write"),

		// With an argument, it is working out the MSS. With neither that nor data, it sends a bare ACK.
		asm.LoadMem(asm.R1, ctx, ctxArgument, asm.Word), asm.LoadMem(asm.R2, ctx, ctxLength, asm.Word), asm.Or.Reg(asm.R1, asm.R2),
		asm.JEq.Imm(asm.R1, 0, "done"),
		asm.Mov.Reg(asm.R1, ctx), asm.Mov.Imm(asm.R2, Size), asm.Mov.Imm(asm.R3, 0),
		asm.FnReserveHdrOpt.Call(),
		asm.Ja.Label("done"),
	}
	return append(append(code, write(ctx, table)...), asm.Mov.Imm(asm.R0, 1).WithSymbol("done"), asm.Return())
}

// write finds the frame that holds a segment, and gives the segment its option.
func write(ctx, table asm.Register) asm.Instructions {
	const sequence, position, payload, index, frame = asm.R8, asm.R9, asm.R5, asm.R4, asm.R3
	const tcpSize, option = 20, -Size
	point := func(back int32) asm.Instructions { // frame at the entry so far before index
		return asm.Instructions{
			asm.Mov.Reg32(asm.R1, index), asm.Sub.Imm32(asm.R1, back), asm.And.Imm32(asm.R1, entries-1), asm.LSh.Imm32(asm.R1, entryBits),
			asm.Mov.Reg(frame, table), asm.Add.Reg(frame, asm.R1),
			asm.LoadMem(asm.R2, frame, tableFrames+entryStart, asm.Word), asm.Mov.Reg32(asm.R1, position), asm.Sub.Reg32(asm.R1, asm.R2),
		}
	}
	code := asm.Instructions{
		asm.LoadMem(asm.R1, ctx, ctxData, asm.DWord).WithSymbol("write"), asm.LoadMem(asm.R2, ctx, ctxDataEnd, asm.DWord),
		asm.Mov.Reg(asm.R3, asm.R1), asm.Add.Imm(asm.R3, tcpSize),
		asm.JGT.Reg(asm.R3, asm.R2, "done"),
		asm.LoadMem(sequence, asm.R1, 4, asm.Word), asm.HostTo(asm.BE, sequence, asm.Word),
		asm.LoadMem(asm.R2, asm.R1, 12, asm.Byte), asm.RSh.Imm(asm.R2, 4), asm.LSh.Imm(asm.R2, 2),
		asm.LoadMem(payload, ctx, ctxLength, asm.Word), asm.Sub.Reg32(payload, asm.R2),
		asm.LoadMem(position, ctx, ctxBytesAcked, asm.DWord), asm.LoadMem(asm.R2, ctx, ctxSndUna, asm.Word),
		asm.Add.Reg32(position, sequence), asm.Sub.Reg32(position, asm.R2),
		asm.LoadMem(index, table, tableTail, asm.Word),
	}
	// Step index back over the frames that start after the position. R1 is then how far into the last the position is.
	for _, step := range []int32{window / 3, window / 3, 64, 32, 16, 8, 4, 2, 1} {
		code = append(append(code, point(step)...), asm.ArSh.Imm32(asm.R1, 31), asm.And.Imm32(asm.R1, step), asm.Sub.Reg32(index, asm.R1))
	}
	return append(append(code, point(1)...),
		asm.LoadMem(asm.R2, frame, tableFrames+entryLength, asm.Word),
		asm.JGE.Reg(asm.R1, asm.R2, "done"),
		asm.Sub.Reg32(sequence, asm.R1), asm.Add.Reg(asm.R1, payload),
		asm.JGT.Reg(asm.R1, asm.R2, "done"),
		asm.LoadMem(asm.R1, frame, tableFrames+entryFields, asm.Word), asm.LoadMem(asm.R2, frame, tableFrames+entryFields+4, asm.Word),
		asm.JEq.Imm(asm.R2, 0, "done"), // a greeting
		asm.StoreImm(asm.RFP, option, Kind|Size<<8|ExID>>8<<16|ExID&0xFF<<24, asm.Word),
		asm.StoreMem(asm.RFP, option+4, asm.R1, asm.Word), asm.StoreMem(asm.RFP, option+8, asm.R2, asm.Word),
		asm.HostTo(asm.BE, sequence, asm.Word), asm.StoreMem(asm.RFP, option+12, sequence, asm.Word),
		asm.Mov.Reg(asm.R1, ctx), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, option), asm.Mov.Imm(asm.R3, Size), asm.Mov.Imm(asm.R4, 0),
		asm.FnStoreHdrOpt.Call(),
	)
}
