; The handler of every kernel. It tells XLA its version, waits for the code, and shares the parts among threads.
; The structures are those of xla/ffi/api/c_api.h, as far as they are read here.

%Arrays = type { i64, ptr, i64, ptr, ptr }                     ; size, extension, count, types, buffers
%Frame = type { i64, ptr, ptr, ptr, i32, %Arrays, %Arrays }    ; size, extension, API, context, stage, in, out
%Version = type { i64, ptr, i32, i32 }                         ; size, extension, major, minor
%Api = type { i64, ptr, %Version, ptr, [12 x ptr] }            ; size, extension, version, internal, functions
%Extension = type { i64, i32, ptr, ptr }                       ; size, type, next, metadata
%Metadata = type { i64, %Version, i32 }                        ; size, version, traits
%Arguments = type { i64, ptr, ptr, ptr, ptr }                  ; size, extension, and up to three more
; Ours. A thread may start after all parts are done, so the job is on the heap, and its last user frees it.
%Job = type { ptr, ptr, ptr, i64, i64, i64, i64 }              ; kernel, in, out, parts, claimed, done, users
%Slot = type { ptr, ptr, ptr, ptr }                            ; function, lock, acquire, release (engine.py)

@failure = private constant [36 x i8] c"a kernel of jaxflux did not compile\00"
declare ptr @malloc(i64)
declare void @free(ptr)

define private void @work(ptr %job) {
  %claimed = getelementptr %Job, ptr %job, i32 0, i32 4
  %done = getelementptr %Job, ptr %job, i32 0, i32 5
  %fixed = load { ptr, ptr, ptr, i64 }, ptr %job
  %kernel = extractvalue { ptr, ptr, ptr, i64 } %fixed, 0
  %inputs = extractvalue { ptr, ptr, ptr, i64 } %fixed, 1
  %outputs = extractvalue { ptr, ptr, ptr, i64 } %fixed, 2
  %parts = extractvalue { ptr, ptr, ptr, i64 } %fixed, 3
  br label %claim
claim:
  %part = atomicrmw add ptr %claimed, i64 1 seq_cst
  %is_left = icmp slt i64 %part, %parts
  br i1 %is_left, label %run, label %end
run:
  call void %kernel(ptr %inputs, ptr %outputs, i64 %part)
  atomicrmw add ptr %done, i64 1 seq_cst
  br label %claim
end:
  ret void
}

define private void @release(ptr %job) {
  %users = getelementptr %Job, ptr %job, i32 0, i32 6
  %before = atomicrmw sub ptr %users, i64 1 seq_cst
  %is_last = icmp eq i64 %before, 1
  br i1 %is_last, label %free, label %end
free:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

define private void @task(ptr %job) {
  call void @work(ptr %job)
  call void @release(ptr %job)
  ret void
}

define private ptr @call_api(ptr %frame, i64 %function, i64 %size, ptr %first, ptr %second, ptr %third) {
  %arguments = alloca %Arguments
  %a0 = insertvalue %Arguments zeroinitializer, i64 %size, 0
  %a1 = insertvalue %Arguments %a0, ptr %first, 2
  %a2 = insertvalue %Arguments %a1, ptr %second, 3
  %a3 = insertvalue %Arguments %a2, ptr %third, 4
  store %Arguments %a3, ptr %arguments
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %callee.at = getelementptr %Api, ptr %api, i32 0, i32 4, i64 %function
  %callee = load ptr, ptr %callee.at
  %result = call ptr %callee(ptr %arguments)
  ret ptr %result
}

; Asks XLA's pool for one more thread. Without a pool that is an error, and the caller does all parts.
define private void @ask_for_help(ptr %frame, ptr %job) {
  %context.at = getelementptr %Frame, ptr %frame, i32 0, i32 3
  %context = load ptr, ptr %context.at
  %error = call ptr @call_api(ptr %frame, i64 11, i64 40, ptr %context, ptr @task, ptr %job)
  %is_refused = icmp ne ptr %error, null
  br i1 %is_refused, label %refused, label %end
refused:
  call ptr @call_api(ptr %frame, i64 2, i64 24, ptr %error, ptr null, ptr null)
  call void @release(ptr %job)
  br label %end
end:
  ret void
}

define private void @share(ptr %frame, ptr %kernel, ptr %inputs, ptr %outputs, i64 %parts) {
start:
  %is_single = icmp eq i64 %parts, 1
  br i1 %is_single, label %alone, label %allocate
allocate:
  %job = call ptr @malloc(i64 56)
  %has_job = icmp ne ptr %job, null
  br i1 %has_job, label %fill, label %alone
alone:
  %part = phi i64 [0, %start], [0, %allocate], [%next, %alone]
  call void %kernel(ptr %inputs, ptr %outputs, i64 %part)
  %next = add i64 %part, 1
  %is_left = icmp slt i64 %next, %parts
  br i1 %is_left, label %alone, label %end
fill:
  %j0 = insertvalue %Job zeroinitializer, ptr %kernel, 0
  %j1 = insertvalue %Job %j0, ptr %inputs, 1
  %j2 = insertvalue %Job %j1, ptr %outputs, 2
  %j3 = insertvalue %Job %j2, i64 %parts, 3
  %j4 = insertvalue %Job %j3, i64 %parts, 6
  store %Job %j4, ptr %job
  br label %ask
ask:
  %threads = phi i64 [1, %fill], [%more, %ask]
  call void @ask_for_help(ptr %frame, ptr %job)
  %more = add i64 %threads, 1
  %wants_more = icmp slt i64 %more, %parts
  br i1 %wants_more, label %ask, label %join
join:
  call void @work(ptr %job)
  %done.at = getelementptr %Job, ptr %job, i32 0, i32 5
  br label %wait
wait:                                                          ; only for parts that a running thread has claimed
  %done = load atomic i64, ptr %done.at acquire, align 8
  %is_done = icmp eq i64 %done, %parts
  br i1 %is_done, label %leave, label %wait
leave:
  call void @release(ptr %job)
  br label %end
end:
  ret void
}

; Runs `opening` once, `kernel` for each part, and `closing` once.
define void @jaxflux_run(ptr %frame, ptr %opening, ptr %kernel, i64 %parts, ptr %closing) {
  %inputs.at = getelementptr %Frame, ptr %frame, i32 0, i32 5, i32 4
  %outputs.at = getelementptr %Frame, ptr %frame, i32 0, i32 6, i32 4
  %inputs = load ptr, ptr %inputs.at
  %outputs = load ptr, ptr %outputs.at
  call void %opening(ptr %inputs, ptr %outputs, i64 0)
  call void @share(ptr %frame, ptr %kernel, ptr %inputs, ptr %outputs, i64 %parts)
  call void %closing(ptr %inputs, ptr %outputs, i64 0)
  ret void
}

; The function in the slot, once it is compiled; null if that has failed.
define private ptr @compiled(ptr %slot) {
  %ready = load atomic ptr, ptr %slot acquire, align 8
  %is_ready = icmp ne ptr %ready, null
  br i1 %is_ready, label %end, label %wait
wait:
  %lock.at = getelementptr %Slot, ptr %slot, i32 0, i32 1
  %fixed = load { ptr, ptr, ptr }, ptr %lock.at
  %lock = extractvalue { ptr, ptr, ptr } %fixed, 0
  %acquire = extractvalue { ptr, ptr, ptr } %fixed, 1
  %release = extractvalue { ptr, ptr, ptr } %fixed, 2
  call i32 %acquire(ptr %lock, i32 1)
  call void %release(ptr %lock)
  br label %end
end:
  %function = load atomic ptr, ptr %slot acquire, align 8
  ret ptr %function
}

define ptr @jaxflux_handle(ptr %frame, ptr %slot, i32 %major, i32 %minor) {
start:
  %first.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %first = load ptr, ptr %first.at
  %is_extended = icmp ne ptr %first, null
  br i1 %is_extended, label %extended, label %run
extended:
  %type.at = getelementptr %Extension, ptr %first, i32 0, i32 1
  %type = load i32, ptr %type.at
  %asks_version = icmp eq i32 %type, 1
  br i1 %asks_version, label %answer, label %run
answer:
  %metadata.at = getelementptr %Extension, ptr %first, i32 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %version.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
  %v0 = insertvalue %Version { i64 24, ptr null, i32 0, i32 0 }, i32 %major, 2
  %v1 = insertvalue %Version %v0, i32 %minor, 3
  store %Version %v1, ptr %version.at
  %traits.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 2
  store i32 0, ptr %traits.at
  ret ptr null
run:
  %function = call ptr @compiled(ptr %slot)
  %has_failed = icmp eq ptr %function, null
  br i1 %has_failed, label %fail, label %call
call:
  call void %function(ptr %frame)
  ret ptr null
fail:                                                          ; 13 is the code of an internal error
  %error = call ptr @call_api(ptr %frame, i64 0, i64 32, ptr @failure, ptr inttoptr (i64 13 to ptr), ptr null)
  ret ptr %error
}
