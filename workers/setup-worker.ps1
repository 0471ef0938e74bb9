<#
.SYNOPSIS
Lets the center start workers on this computer: OpenSSH server, firewall and key.

.PARAMETER PublicKey
The center's public key. By default the center.pub beside this script.
#>
[CmdletBinding(SupportsShouldProcess)]
param([string]$PublicKey)

$ErrorActionPreference = 'Stop'

function Add-Key([string]$File, [string]$Key) {
    New-Item -ItemType Directory -Force -Path (Split-Path $File) | Out-Null
    $lines = @(if (Test-Path -LiteralPath $File) { Get-Content -LiteralPath $File })
    if ($lines -notcontains $Key) {
        # sshd reads neither UTF-16 nor a byte-order mark.
        [IO.File]::WriteAllLines($File, [string[]]($lines + $Key))
    }
}

if (-not $PublicKey) { $PublicKey = Join-Path $PSScriptRoot 'center.pub' }
if (-not (Test-Path -LiteralPath $PublicKey)) {
    throw "There is no $PublicKey. On the center, run: add-package up --write-scripts FOLDER"
}
$key = (Get-Content -LiteralPath $PublicKey -TotalCount 1).Trim()
if ($key -notmatch '^(ssh|ecdsa)-\S+ \S+') { throw "$PublicKey is not a public key." }

if (-not $WhatIfPreference) {
    net session | Out-Null
    if ($LASTEXITCODE -ne 0) { throw 'Open PowerShell with "Run as administrator", and run this again.' }
}

if ($PSCmdlet.ShouldProcess('the OpenSSH server', 'Install and start')) {
    if (-not (Get-Service sshd -ErrorAction SilentlyContinue)) {
        Write-Host 'Installing the OpenSSH server. This can take several minutes.'
        Add-WindowsCapability -Online -Name 'OpenSSH.Server~~~~0.0.1.0' | Out-Null
    }
    Set-Service sshd -StartupType Automatic
    Start-Service sshd
}

if ($PSCmdlet.ShouldProcess('port 22', 'Open to the local network')) {
    # Windows calls most Wi-Fi "public", and OpenSSH's own rule may leave that out.
    Remove-NetFirewallRule -Name 'add-package-ssh' -ErrorAction SilentlyContinue
    New-NetFirewallRule -Name 'add-package-ssh' -DisplayName 'add_package (SSH)' -Direction Inbound `
        -Protocol TCP -LocalPort 22 -RemoteAddress LocalSubnet -Profile Any -Action Allow | Out-Null
}

if ($PSCmdlet.ShouldProcess($PublicKey, 'Authorise')) {
    # For administrators sshd reads only this file, and only if nobody else may write to it.
    $file = Join-Path $env:ProgramData 'ssh/administrators_authorized_keys'
    Add-Key $file $key
    # Administrators and SYSTEM, by number, because their names depend on the language.
    icacls $file /inheritance:r /grant '*S-1-5-32-544:F' '*S-1-5-18:F' | Out-Null
}

$login = "$([Environment]::UserName)@$([Environment]::MachineName)".ToLower()
Write-Host "On the center, run: add-package up --install `"$login`""
Write-Host 'This computer needs Python 3.11 or later from python.org, not from the Microsoft Store.'
