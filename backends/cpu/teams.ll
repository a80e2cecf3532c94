; How many threads short phases get.
;
; Their data stays in the caches. Where one phase splits it by rows and the next by columns, it moves between the cores
; each time, which can cost more than the threads gain. That depends on where the system has put the threads, so it is
; measured: a window of phases now and then tries another limit, and keeps it if it beats the windows on both sides.
; Only the holder of the pool calls these.

; By each phase's hash: its code's address plus its number, and the limit that was found for it. 2^20 is no limit.
@limits = internal global [64 x { i64, i64 }] zeroinitializer
; 0 a bit for each phase's hash, 1 the count of phases, 2 their cost, 3 microseconds, 4 the largest team,
; 5 whether a limit has cut a team, 6 whether the caches have settled
%window = type { i64, i64, double, i64, i64, i1, i1 }
@window = internal global %window zeroinitializer
@last.phases = internal global i64 0
@rest = internal global i64 1 ; windows before the next trial; 0 in it, and -1 in the window after it
@pause = internal global i64 2 ; the last rest, which doubles while trials fail
@trials = internal global i64 0
@tried = internal global i64 0 ; the limit in the last trial
@speed.before = internal global double 0.0
@speed.tried = internal global double 0.0

declare i64 @llvm.cttz.i64(i64, i1)

define internal i64 @microseconds() {
  %time = alloca { i64, i32 }, align 16
  call i32 @gettimeofday(ptr %time, ptr null)
  %seconds = load i64, ptr %time
  %micros.at = getelementptr { i64, i32 }, ptr %time, i64 0, i32 1
  %micros.narrow = load i32, ptr %micros.at
  %micros = zext i32 %micros.narrow to i64
  %whole = mul i64 %seconds, 1000000
  %now = add i64 %whole, %micros
  ret i64 %now
}

define internal i64 @hash_of(i64 %key) {
  %mixed = mul i64 %key, -7046029254386353131
  %hash = lshr i64 %mixed, 58
  ret i64 %hash
}

define internal i64 @limit_of(i64 %key) {
  %hash = call i64 @hash_of(i64 %key)
  %key.at = getelementptr { i64, i64 }, ptr @limits, i64 %hash
  %limit.at = getelementptr { i64, i64 }, ptr @limits, i64 %hash, i32 1
  %known = load i64, ptr %key.at
  %found = load i64, ptr %limit.at
  %is.known = icmp eq i64 %known, %key
  %limit = select i1 %is.known, i64 %found, i64 1048576
  store i64 %key, ptr %key.at
  store i64 %limit, ptr %limit.at
  %rest = load i64, ptr @rest
  %in.trial = icmp eq i64 %rest, 0
  %tried = load i64, ptr @tried
  %result = select i1 %in.trial, i64 %tried, i64 %limit
  ret i64 %result
}

define internal void @set_limits(i64 %phases, i64 %limit) {
entry:
  br label %phase
phase:
  %left = phi i64 [ %phases, %entry ], [ %others, %phase ]
  %hash = call i64 @llvm.cttz.i64(i64 %left, i1 true)
  %limit.at = getelementptr { i64, i64 }, ptr @limits, i64 %hash, i32 1
  store i64 %limit, ptr %limit.at
  %below = sub i64 %left, 1
  %others = and i64 %left, %below
  %more = icmp ne i64 %others, 0
  br i1 %more, label %phase, label %done
done:
  ret void
}

; A window has at least 16 phases and 200 microseconds. Those in its first 4 and 100 do not count, as threads wake then.
define internal void @note_phase(i64 %key, i64 %team, i1 %is.cut, double %cost, i64 %micros) {
entry:
  %old = load %window, ptr @window
  %old.phases = extractvalue %window %old, 0
  %old.count = extractvalue %window %old, 1
  %old.cost = extractvalue %window %old, 2
  %old.micros = extractvalue %window %old, 3
  %old.team = extractvalue %window %old, 4
  %old.cut = extractvalue %window %old, 5
  %counts = extractvalue %window %old, 6
  %hash = call i64 @hash_of(i64 %key)
  %bit = shl i64 1, %hash
  %any.cut = or i1 %old.cut, %is.cut
  %phases = or i64 %old.phases, %bit
  %count = add i64 %old.count, 1
  %costs = fadd double %old.cost, %cost
  %forward = call i64 @llvm.smax.i64(i64 %micros, i64 0) ; the clock may be set back
  %time = add i64 %old.micros, %forward
  %largest = call i64 @llvm.smax.i64(i64 %old.team, i64 %team)
  %new.0 = insertvalue %window %old, i64 %phases, 0
  %new.1 = insertvalue %window %new.0, i64 %count, 1
  %new.2 = insertvalue %window %new.1, double %costs, 2
  %new.3 = insertvalue %window %new.2, i64 %time, 3
  %new.4 = insertvalue %window %new.3, i64 %largest, 4
  %new = insertvalue %window %new.4, i1 %any.cut, 5
  store %window %new, ptr @window
  %least.count = select i1 %counts, i64 16, i64 4
  %least.time = select i1 %counts, i64 200, i64 100
  %has.count = icmp sge i64 %count, %least.count
  %has.time = icmp sge i64 %time, %least.time
  %is.full = and i1 %has.count, %has.time
  br i1 %is.full, label %full, label %done
full:
  br i1 %counts, label %end, label %settle
settle:
  store %window { i64 0, i64 0, double 0.0, i64 0, i64 0, i1 false, i1 true }, ptr @window
  br label %done
end:
  store %window zeroinitializer, ptr @window
  %time.real = sitofp i64 %time to double
  %speed = fdiv double %costs, %time.real
  call void @end_window(i64 %phases, i64 %largest, i1 %any.cut, double %speed)
  br label %done
done:
  ret void
}

define internal void @end_window(i64 %phases, i64 %team, i1 %is.cut, double %speed) {
entry:
  %rest = load i64, ptr @rest
  %trials = load i64, ptr @trials
  %last.phases = load i64, ptr @last.phases
  store i64 %phases, ptr @last.phases
  %same = icmp eq i64 %phases, %last.phases
  br i1 %same, label %count, label %other
other: ; Speeds compare only on the same phases. New work has a trial soon, but not always at the same point in it.
  %stride = mul i64 %trials, 7
  %spread = and i64 %stride, 15
  %soon = add i64 %spread, 2
  %resting = icmp sgt i64 %rest, 0
  %sooner = call i64 @llvm.smin.i64(i64 %rest, i64 %soon)
  %wait = select i1 %resting, i64 %sooner, i64 %soon
  store i64 %wait, ptr @rest
  ret void
count:
  %left = sub i64 %rest, 1
  store i64 %left, ptr @rest
  switch i64 %rest, label %done [ i64 1, label %try  i64 0, label %tried  i64 -1, label %judge ]
try: ; half the team, or in turn with that, no limit
  store double %speed, ptr @speed.before
  %next.trials = add i64 %trials, 1
  store i64 %next.trials, ptr @trials
  %odd = trunc i64 %trials to i1
  %in.turn = and i1 %odd, %is.cut
  %is.alone = icmp eq i64 %team, 1
  %lifts = or i1 %in.turn, %is.alone
  %half = lshr i64 %team, 1
  %trial = select i1 %lifts, i64 1048576, i64 %half
  store i64 %trial, ptr @tried
  ret void
tried:
  store double %speed, ptr @speed.tried
  ret void
judge: ; Fewer threads must gain 15%, and more must only not lose.
  %candidate = load i64, ptr @tried
  %before = load double, ptr @speed.before
  %during = load double, ptr @speed.tried
  %is.fewer = icmp ne i64 %candidate, 1048576
  %share = select i1 %is.fewer, double 0.87, double 1.0
  %counted = fmul double %during, %share
  %beats.before = fcmp ogt double %counted, %before
  %beats.after = fcmp ogt double %counted, %speed
  %wins = and i1 %beats.before, %beats.after
  %pause = load i64, ptr @pause
  %doubled = shl i64 %pause, 1
  %longer = call i64 @llvm.smin.i64(i64 %doubled, i64 64)
  %next.pause = select i1 %wins, i64 2, i64 %longer
  store i64 %next.pause, ptr @pause
  store i64 %next.pause, ptr @rest
  br i1 %wins, label %keep, label %done
keep:
  call void @set_limits(i64 %phases, i64 %candidate)
  ret void
done:
  ret void
}
