defmodule Rexla.CustomKernels do
  @moduledoc false
  # Blocks that run the code of kernels.cu or kernels.c, whichever suits the client.

  alias Rexla.CustomCall.Spec

  # The kernels use nothing newer, and this way every driver takes them.
  @ptx __DIR__
       |> Path.join("kernels.ptx")
       |> File.read!()
       |> String.replace(".version 8.4", ".version 6.0")

  def ptx, do: @ptx

  @doc "A new folder, which is removed when the test or the module ends."
  def folder do
    folder = Path.join(System.tmp_dir!(), "rexla-custom-#{Base.encode16(:rand.bytes(8))}")
    File.mkdir_p!(folder)
    ExUnit.Callbacks.on_exit(fn -> File.rm_rf!(folder) end)
    folder
  end

  def build_library(flags \\ []) do
    path = Path.join(folder(), "kernels.so")
    source = Path.join(__DIR__, "kernels.c")
    {_, 0} = System.cmd("cc", ~w(-shared -fPIC -pthread -o) ++ [path, source | flags])
    path
  end

  @doc "A block whose spec has the code for the client, and `fields` or what they give for the operand."
  def block(library, fields, args, default) do
    answer = fn _out, [first | _], client ->
      code =
        case client.platform do
          :host -> [library: library]
          :cuda -> [ptx: @ptx, grid: div(Nx.size(first) + 31, 32), block: 32]
        end

      fields = if is_function(fields), do: fields.(first), else: fields
      {:ok, struct!(Spec, code ++ fields)}
    end

    Nx.block(%Rexla.CustomBlock{answer: answer}, args, default.(hd(args)), fn _, x ->
      default.(x)
    end)
  end

  @doc "The code multiplies by `factor`, and the default body by `meant`, so a result tells which ran."
  def scale(library, x, factor, meant, fields \\ []) do
    call = &([entry: "scale", parameters: [s32: Nx.size(&1), f32: factor]] ++ fields)
    block(library, call, [x], &Nx.multiply(&1, meant))
  end

  def tally(library, x, fields \\ []) do
    parameters = [s32: Nx.size(x), scratch: Nx.byte_size(x), zeros: Nx.byte_size(x)]
    call = [entry: "tally", parameters: parameters, zeroed: [1]]
    block(library, call ++ fields, [x], &{Nx.multiply(&1, 2), Nx.sum(&1)})
  end
end
