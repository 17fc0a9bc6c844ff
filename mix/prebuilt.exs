defmodule Rexla.Build.Prebuilt do
  @moduledoc false
  # The libraries that come in the package, under `prebuilt/`.
  #
  # One is used only if it was built from exactly the sources beside it, is whole, and opens on this
  # system. They lie outside `priv`, so that a release holds only the one that it needs.

  alias Rexla.Build.Sources

  @format 1
  @index "prebuilt/index.json"

  @doc "Where the library for a platform, such as `x86_64-linux-gnu`, lies."
  @spec path(String.t()) :: Path.t()
  def path(platform), do: "prebuilt/#{platform}/librexla_nif.so"

  @doc "Records that the libraries of these platforms were built from the present sources."
  @spec write_index([String.t()]) :: :ok
  def write_index(platforms) do
    libraries = Map.new(platforms, &{&1, Sources.checksum(File.read!(path(&1)))})
    index = %{format: @format, sources: Sources.digest(), libraries: libraries}
    File.write!(@index, JSON.encode!(index))
  end

  @doc "The library for this system and for sources with this digest, or why there is none."
  @spec find(String.t()) :: {:ok, Path.t()} | {:error, String.t()}
  def find(digest) do
    platform = platform(List.to_string(:erlang.system_info(:system_architecture)))

    with {:ok, libraries} <- libraries(digest),
         {:ok, checksum} <- fetch(libraries, platform),
         :ok <- verify(path(platform), checksum),
         :ok <- open(path(platform)) do
      {:ok, path(platform)}
    end
  end

  @doc "Drops the vendor from the VM's target, which is what a NIF must match."
  @spec platform(String.t()) :: String.t()
  def platform(target), do: String.replace(target, ~r/^(\w+)-\w+-linux/, "\\1-linux")

  defp libraries(digest) do
    case with({:ok, text} <- File.read(@index), do: JSON.decode(text)) do
      {:ok, %{"format" => @format, "sources" => ^digest, "libraries" => %{} = libraries}} ->
        {:ok, libraries}

      {:ok, %{"format" => @format, "sources" => other}} when other != digest ->
        {:error, "the Rust sources are not those of the prebuilt libraries"}

      {:error, :enoent} ->
        {:error, "this copy has no prebuilt libraries"}

      _ ->
        {:error, "#{@index} cannot be read"}
    end
  end

  defp fetch(libraries, platform) do
    with :error <- Map.fetch(libraries, platform) do
      known = libraries |> Map.keys() |> Enum.join(" and ")
      {:error, "the prebuilt libraries are for #{known}, and this system is #{platform}"}
    end
  end

  # To map a library that is cut short would end the VM.
  defp verify(path, checksum) do
    case File.read(path) do
      {:ok, bytes} ->
        if Sources.checksum(bytes) == checksum, do: :ok, else: {:error, "#{path} is damaged"}

      {:error, reason} ->
        {:error, "#{path} cannot be read (#{:file.format_error(reason)})"}
    end
  end

  # The system's loader knows best whether its glibc is new enough and libgcc is there. Once it has
  # opened the library, the VM finds that it is for another module than this, and closes it again.
  defp open(path) do
    case :erlang.load_nif(path |> Path.expand() |> Path.rootname(), nil) do
      {:error, {:bad_lib, _}} -> :ok
      {:error, {_, detail}} -> {:error, "the prebuilt library does not load here (#{detail})"}
    end
  end
end
