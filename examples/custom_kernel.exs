# Runs a kernel that was written in CUDA C in place of a block's default body. It needs a driver for
# CUDA 12.4 or newer, and no toolkit: kernels/rms_norm.ptx was compiled ahead of time.
Code.require_file("support.exs", __DIR__)

# Only a script needs this: Mix has consolidated the protocol already, so it would miss the one below.
protocol = Application.app_dir(:rexla, "ebin/Elixir.Rexla.CustomCall")
{:module, _} = :code.load_abs(to_charlist(protocol))

defmodule RMSNorm do
  import Nx.Defn

  defstruct epsilon: 1.0e-6

  deftransform run(x, weight) do
    Nx.block(%RMSNorm{}, [x, weight], x, &default(&2, &3, epsilon: &1.epsilon))
  end

  # What the block means. It runs wherever the kernel does not, and gives the gradient.
  defn default(x, weight, opts \\ []) do
    x * Nx.rsqrt(Nx.mean(x * x, axes: [-1], keep_axes: true) + opts[:epsilon]) * weight
  end
end

defimpl Rexla.CustomCall, for: RMSNorm do
  @ptx File.read!(Path.join(__DIR__, "kernels/rms_norm.ptx"))
  @warps 4

  def call(block, %{type: {:f, 32}} = out, [_x, %{shape: {columns}}], %{platform: :cuda}) do
    {:ok,
     %Rexla.CustomCall.Spec{
       ptx: @ptx,
       entry: "rms_norm",
       grid: div(Nx.size(out), columns),
       block: 32 * @warps,
       shared_bytes: 4 * @warps,
       parameters: [s32: columns, f32: block.epsilon],
       operand_element_types: [:f32, :f32]
     }}
  end

  def call(_block, _out, _args, _client), do: :skip
end

x = {6, 300} |> Nx.iota(type: :f32) |> Nx.sin()
weight = Nx.linspace(0.5, 1.5, n: 300)
IO.puts("Device:  #{Rexla.Client.fetch!(:cuda).description}")

Rexla.CustomCall.Check.run!(&RMSNorm.run/2, [x, weight], client: :cuda)
IO.puts("Check:   the kernel agrees with the default body, and stays inside its result")

loss_and_gradient = fn x, weight ->
  Nx.Defn.value_and_grad(weight, &(x |> RMSNorm.run(&1) |> Nx.tanh() |> Nx.pow(2) |> Nx.mean()))
end

IO.puts(Rexla.explain(loss_and_gradient, [x, weight], client: :cuda))

# The host has no code for the block, so it runs the default body.
{loss, gradient} = Rexla.jit_apply(loss_and_gradient, [x, weight], client: :cuda)
{host_loss, host_gradient} = Rexla.jit_apply(loss_and_gradient, [x, weight], client: :host)
Examples.check_close!("the loss beside the host's", loss, host_loss, 1.0e-5)
Examples.check_close!("the gradient beside the host's", gradient, host_gradient, 1.0e-5)
