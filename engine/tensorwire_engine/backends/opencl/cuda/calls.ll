; Makes a list of calls, up to the first that fails. Each is five words: a function, and its arguments or padding.

%Call = type { ptr, i64, i64, i64, i64 }

; Returns 0, or else the failed call's index in the upper half and its error code in the lower.
define i64 @calls(ptr %calls, i64 %count) {
entry:
  br label %next
next:
  %index = phi i64 [0, %entry], [%following, %call]
  %is_left = icmp slt i64 %index, %count
  br i1 %is_left, label %call, label %end
call:
  %address = getelementptr %Call, ptr %calls, i64 %index
  %row = load %Call, ptr %address
  %function = extractvalue %Call %row, 0
  %first = extractvalue %Call %row, 1
  %second = extractvalue %Call %row, 2
  %third = extractvalue %Call %row, 3
  %fourth = extractvalue %Call %row, 4
  %code = call i32 %function(i64 %first, i64 %second, i64 %third, i64 %fourth)
  %following = add i64 %index, 1
  %is_done = icmp eq i32 %code, 0
  br i1 %is_done, label %next, label %failed
failed:
  %upper = shl i64 %index, 32
  %lower = zext i32 %code to i64
  %failure = or i64 %upper, %lower
  ret i64 %failure
end:
  ret i64 0
}
