defmodule Rexla do
  @moduledoc """
  An `Nx.Defn.Compiler` that fuses a numerical function into kernels for the CPU or an NVIDIA GPU.

      config :nx, default_backend: Rexla.Backend
      config :nx, default_defn_options: [compiler: Rexla]

  ## Options

    * `:client` and `:device_id` - where to run. See `Rexla.Client`
    * `:precision` - `:default` lets a device trade precision for speed in large `f32` products.
      `:highest`, or `:high`, does not
    * `:hooks` - callbacks for named hooks, which run in the calling process

  A wrong value for one of these raises. Other options are ignored.
  """

  @behaviour Nx.Defn.Compiler

  alias Rexla.{Client, Explanation, Jit, Native, Options}

  @doc """
  Returns a function that compiles `fun` for the arguments it is given, and runs it.

  ## Examples

      iex> Rexla.jit(&Nx.add(&1, &1)).(Nx.tensor([1, 2, 3]))
      #Nx.Tensor<
        s32[3]
        [2, 4, 6]
      >

  """
  @spec jit(function(), keyword()) :: function()
  def jit(fun, opts \\ []), do: Nx.Defn.jit(fun, with_compiler(opts))

  @doc """
  Compiles `fun` for `args` and runs it.
  """
  @spec jit_apply(function(), [term()], keyword()) :: term()
  def jit_apply(fun, args, opts \\ []), do: Nx.Defn.jit_apply(fun, args, with_compiler(opts))

  @doc """
  Compiles `fun` now, and returns a function that takes arguments like `templates` and no others.
  """
  @spec compile(function(), [term()], keyword()) :: function()
  def compile(fun, templates, opts \\ []),
    do: Nx.Defn.compile(fun, templates, with_compiler(opts))

  @doc """
  Whether `fun` is compiled already for `args`, which may be templates, and `opts`.
  """
  @spec cached?(function(), [term()], keyword()) :: boolean()
  def cached?(fun, args, opts \\ []), do: Jit.cached?(fun, args, opts)

  @doc """
  Says what `fun` compiles to for `args`, which may be templates. Nothing is run.

  ## Examples

      iex> Rexla.explain(&Nx.exp(Nx.add(&1, 1)), [Nx.template({8}, :f32)]).launches
      1

  """
  @spec explain(function(), [term()], keyword()) :: Explanation.t()
  def explain(fun, args, opts \\ []) do
    {graphs, opts} = Jit.trace(fun, args, opts)
    {kernels, peak_bytes} = Native.ok!(Native.explain(Client.fetch!(opts).ref, graphs))
    launches = kernels |> Enum.map(& &1.launches) |> Enum.sum()
    %Explanation{kernels: kernels, launches: launches, peak_bytes: peak_bytes}
  end

  @doc """
  Returns the PTX module of each kernel of `fun` for `args`. No GPU is needed.

  ## Options

    * `:capability` - the card's compute capability. Defaults to `{8, 0}`
    * `:cuda` - the CUDA version of its driver. Defaults to `{12, 4}`
  """
  @spec to_ptx(function(), [term()], keyword()) :: [String.t()]
  def to_ptx(fun, args, opts \\ []) do
    capability = version!(opts, :capability, {8, 0})
    cuda = version!(opts, :cuda, {12, 4})
    {graphs, _opts} = Jit.trace(fun, args, opts)
    Native.ok!(Native.to_ptx(graphs, capability, cuda))
  end

  @impl true
  def __jit__(key, vars, fun, args_list, opts), do: Jit.compile(key, vars, fun, opts).(args_list)

  @impl true
  def __compile__(key, vars, fun, opts), do: Jit.compile(key, vars, fun, opts)

  @impl true
  def __to_backend__(opts) do
    client = Client.fetch!(opts)
    {Rexla.Backend, client: client.platform, device_id: client.device_id}
  end

  @impl true
  def __partitions_options__(opts) do
    if opts[:device_id] || is_struct(opts[:client], Client) do
      [opts]
    else
      count = Client.device_count(Client.fetch!(opts).platform)
      for device_id <- 0..(count - 1)//1, do: Keyword.put(opts, :device_id, device_id)
    end
  end

  defp with_compiler(opts), do: Keyword.put(opts, :compiler, __MODULE__)

  defp version!(opts, name, default) do
    case Keyword.get(opts, name, default) do
      {major, minor} when major in 0..999 and minor in 0..99 -> {major, minor}
      other -> Options.refuse!(other, name, "a version such as #{inspect(default)}")
    end
  end
end
