# Trains a small network to compute exclusive or, on Rexla's core alone: no Nx is needed.
# The whole training loop is one graph, in the text form of docs/internals/graphs.md.

alias Rexla.{Buffer, Client, Executable}

state = "%step: s32[], %x: f32[4,3], %y: f32[4,1], %w: f32[3,8], %v: f32[8,1]"

forward = """
  %sums = dot %x, %w left=[1] right=[0]
  %hidden = tanh %sums
  %logits = dot %hidden, %v left=[1] right=[0]
  %guess = sigmoid %logits
"""

program = """
graph unfinished(#{state}) {
  %steps = const value=500 : s32[]
  %more = less %step, %steps
  return %more
}

graph descend(#{state}) {
#{forward}
  %rate = const value=0.3 : f32[]
  %miss = subtract %y, %guess
  %push = multiply %miss, %rate
  %back = dot %push, %v left=[1] right=[1]
  %square = multiply %hidden, %hidden
  %damped = multiply %back, %square
  %hidden_push = subtract %back, %damped
  %dw = dot %x, %hidden_push left=[0] right=[0]
  %dv = dot %hidden, %push left=[0] right=[0]
  %next_w = add %w, %dw
  %next_v = add %v, %dv
  %one = const value=1 : s32[]
  %next_step = add %step, %one
  return %next_step, %x, %y, %next_w, %next_v
}

graph main(%x: f32[4,3], %y: f32[4,1], %first_w: f32[3,8], %first_v: f32[8,1]) {
  %zero = const value=0 : s32[]
  %trained = while %zero, %x, %y, %first_w, %first_v test=@unfinished body=@descend
  %w = result %trained index=3
  %v = result %trained index=4
#{forward}
  return %guess
}
"""

cases = [{0, 0, 0}, {0, 1, 1}, {1, 0, 1}, {1, 1, 0}]
pack = fn numbers -> for number <- numbers, into: <<>>, do: <<number::float-32-little>> end
:rand.seed(:exsss, 1)

args = [
  pack.(Enum.flat_map(cases, fn {a, b, _} -> [a, b, 1] end)),
  pack.(Enum.map(cases, fn {_, _, answer} -> answer end)),
  pack.(for _ <- 1..24, do: :rand.normal()),
  pack.(for _ <- 1..8, do: :rand.normal())
]

{time, bytes} =
  :timer.tc(fn ->
    [guesses] = program |> Executable.compile() |> Executable.run(args)
    Buffer.to_binary(guesses)
  end)

guesses = for <<guess::float-32-little <- bytes>>, do: guess
IO.puts("\nA network of 8 hidden units, after 500 steps of training\n")

for {{a, b, answer}, guess} <- Enum.zip(cases, guesses) do
  IO.puts("  #{a} xor #{b} = #{Float.round(guess, 3)}")
  if round(guess) != answer, do: raise("the network has not learnt #{a} xor #{b}")
end

IO.puts("\nDevice:  #{Client.fetch!().description}")
IO.puts("Time:    #{Float.round(time / 1000, 1)} ms to compile and train")
