(* Chains that are known by construction, across the stacks that OCaml 5 switches between.
   Usage: switches NAME MILLISECONDS. Each function adds one to a result, so that its call is no tail call. *)

let[@inline never] spin rounds =
  let value = ref 1 in
  for i = 1 to rounds do value := !value * 31 + i done;
  !value

let[@inline never] compute () = spin 1_000_000 + 1

let text = String.make 1_000_000 'x'
let same_text = String.make 1_000_000 'x'

(* C code runs on the thread's own stack. *)
let[@inline never] digest () = String.length (Digest.string text) + 1

(* A call of C code that never allocates keeps the fiber's stack pointer only in a register. *)
let[@inline never] rec descend depth =
  if depth = 0 then String.compare text same_text + 1 else descend (depth - 1) + 1
let[@inline never] compare () = descend 100 + 1

(* The collector is C code too, and calls a finaliser back. *)
let[@inline never] finalise _ = ignore (Sys.opaque_identity (spin 20_000_000))
let[@inline never] collect () = Gc.finalise finalise (Sys.opaque_identity (ref 0)); Gc.full_major (); 1

(* Each handler of effects runs its body on a new fiber. *)
let[@inline never] handled body () = Effect.Deep.try_with body () { effc = (fun _ -> None) } + 1

let[@inline never] repeat work =
  let seconds = float_of_string Sys.argv.(2) /. 1000. in
  while Sys.time () < seconds do ignore (Sys.opaque_identity (work ())) done

let () =
  match Sys.argv.(1) with
  | "compute" -> repeat compute
  | "digest" -> repeat digest
  | "compare" -> repeat compare
  | "callback" -> repeat collect
  | "effects" -> repeat (handled (handled digest))
  | "domain" -> Domain.join (Domain.spawn (fun () -> repeat digest))
  | _ -> exit 2
