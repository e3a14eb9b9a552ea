; Sets the arguments of a list of kernels and enqueues them, with no event. replay.py describes the tables.

%Call = type { ptr, ptr, ptr, ptr, ptr, ptr }  ; clSetKernelArg, clEnqueueNDRangeKernel, queue, words, addresses, halt
%Row = type { ptr, ptr, i64, i64, i64, i64, i64 }  ; kernel, lock, work-items, group, buffers, handles, table's bytes

; Returns the index of the first launch that was not enqueued: `stop`, one without a row, one whose kernel another stream
; holds, or one that the driver refused. Python runs that one, and raises the driver's error if there is one.
define i64 @replay(ptr %call_address, ptr %starts, i64 %start, i64 %stop) {
entry:
  %call = load %Call, ptr %call_address
  %words = extractvalue %Call %call, 3
  %halt = extractvalue %Call %call, 5
  br label %next
next:
  %index = phi i64 [%start, %entry], [%following, %unlock]
  %halted = load volatile i64, ptr %halt
  %is_wanted = icmp eq i64 %halted, 0
  %is_left = icmp slt i64 %index, %stop
  %goes_on = and i1 %is_wanted, %is_left
  br i1 %goes_on, label %find, label %end
find:
  %start_address = getelementptr i64, ptr %starts, i64 %index
  %row_start = load i64, ptr %start_address
  %has_row = icmp sge i64 %row_start, 0
  %row = getelementptr i64, ptr %words, i64 %row_start
  br i1 %has_row, label %lock, label %end
lock:  ; a kernel has one set of arguments, and other streams may use it too
  %lock_address = getelementptr %Row, ptr %row, i64 0, i32 1
  %lock_word = load ptr, ptr %lock_address
  %was_held = atomicrmw xchg ptr %lock_word, i64 1 acquire
  %is_ours = icmp eq i64 %was_held, 0
  br i1 %is_ours, label %unlock, label %end
unlock:
  %code = call i32 @launch(%Call %call, ptr %row)
  store atomic i64 0, ptr %lock_word release, align 8
  %following = add i64 %index, 1
  %is_queued = icmp eq i32 %code, 0
  br i1 %is_queued, label %next, label %end
end:
  ret i64 %index
}

define private i32 @launch(%Call %call, ptr %row_address) {
entry:
  %set_argument = extractvalue %Call %call, 0
  %addresses = extractvalue %Call %call, 4
  %row = load %Row, ptr %row_address
  %kernel = extractvalue %Row %row, 0
  %buffers = extractvalue %Row %row, 4
  %handles = extractvalue %Row %row, 5
  %table_bytes = extractvalue %Row %row, 6
  %arguments = getelementptr %Row, ptr %row_address, i64 1
  %pointers = add i64 %buffers, %handles
  %has_table = icmp ne i64 %table_bytes, 0
  %tables = zext i1 %has_table to i64
  %count = add i64 %pointers, %tables
  br label %next
next:
  %place = phi i64 [0, %entry], [%following, %set]
  %is_left = icmp slt i64 %place, %count
  br i1 %is_left, label %set, label %enqueue
set:
  %word_address = getelementptr i64, ptr %arguments, i64 %place
  %slot = load i64, ptr %word_address
  %slot_address = getelementptr i64, ptr %addresses, i64 %slot
  %is_buffer = icmp slt i64 %place, %buffers
  %value = select i1 %is_buffer, ptr %slot_address, ptr %word_address
  %is_pointer = icmp slt i64 %place, %pointers
  %size = select i1 %is_pointer, i64 8, i64 %table_bytes
  %number = trunc i64 %place to i32
  %code = call i32 %set_argument(ptr %kernel, i32 %number, i64 %size, ptr %value)
  %following = add i64 %place, 1
  %is_set = icmp eq i32 %code, 0
  br i1 %is_set, label %next, label %refused
enqueue:
  %enqueue_kernel = extractvalue %Call %call, 1
  %queue = extractvalue %Call %call, 2
  %items = getelementptr %Row, ptr %row_address, i64 0, i32 2
  %group = getelementptr %Row, ptr %row_address, i64 0, i32 3
  %result = call i32 %enqueue_kernel(ptr %queue, ptr %kernel, i32 1, ptr null, ptr %items, ptr %group, i32 0, ptr null, ptr null)
  ret i32 %result
refused:
  ret i32 %code
}
