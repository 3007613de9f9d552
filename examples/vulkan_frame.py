"""Vulkan fills a frame on one GPU, and CUDA takes it to another, or to the same if there is one.

On a DGX Station the GPU that draws and the one that computes have no peer access, and Vulkan must
start before CUDA does.

Usage: pip install vulkan && python examples/vulkan_frame.py
"""

import contextlib
import os
import sys
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import vulkan as vk

import overspill  # This does not start CUDA.

SHAPE, COLOUR = (1080, 1920), 0xFF3366CC
FRAME_BYTES = 4 * SHAPE[0] * SHAPE[1]
NVIDIA = 0x10DE
OPAQUE_FD = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT


class Frame(NamedTuple):
    fd: int
    size: int
    gpu: str


def choose_gpu(instance: Any) -> tuple[Any, int]:
    """Return the first NVIDIA GPU that can draw, and its graphics queue family."""
    for gpu in vk.vkEnumeratePhysicalDevices(instance):
        is_nvidia = vk.vkGetPhysicalDeviceProperties(gpu).vendorID == NVIDIA
        for family, queues in enumerate(vk.vkGetPhysicalDeviceQueueFamilyProperties(gpu)):
            if is_nvidia and queues.queueFlags & vk.VK_QUEUE_GRAPHICS_BIT:
                return gpu, family
    sys.exit("Vulkan sees no NVIDIA GPU that draws. Check `vulkaninfo --summary`.")


def uuid_of(gpu: Any) -> str:
    """Return the GPU's UUID, since Vulkan and CUDA number GPUs differently."""
    identity = vk.VkPhysicalDeviceIDProperties()
    vk.vkGetPhysicalDeviceProperties2(gpu, vk.VkPhysicalDeviceProperties2(pNext=identity))
    return f"GPU-{uuid.UUID(bytes=bytes(identity.deviceUUID))}"


def allocate(gpu: Any, device: Any, buffer: Any) -> tuple[Any, int]:
    needs = vk.vkGetBufferMemoryRequirements(device, buffer)
    kinds = vk.vkGetPhysicalDeviceMemoryProperties(gpu)
    kind = next(
        index
        for index in range(kinds.memoryTypeCount)
        if needs.memoryTypeBits >> index & 1
        and kinds.memoryTypes[index].propertyFlags & vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
    )
    dedicated = vk.VkMemoryDedicatedAllocateInfo(buffer=buffer)
    exported = vk.VkExportMemoryAllocateInfo(pNext=dedicated, handleTypes=OPAQUE_FD)
    info = vk.VkMemoryAllocateInfo(pNext=exported, allocationSize=needs.size, memoryTypeIndex=kind)
    return vk.vkAllocateMemory(device, info, None), needs.size


def fill(device: Any, family: int, buffer: Any) -> None:
    """Fill the buffer, hand it over to other APIs, and wait."""
    pool = vk.vkCreateCommandPool(device, vk.VkCommandPoolCreateInfo(queueFamilyIndex=family), None)
    info = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
    commands = vk.vkAllocateCommandBuffers(device, info)
    handover = vk.VkBufferMemoryBarrier(
        srcAccessMask=vk.VK_ACCESS_TRANSFER_WRITE_BIT,
        srcQueueFamilyIndex=family,
        dstQueueFamilyIndex=0xFFFFFFFE,  # VK_QUEUE_FAMILY_EXTERNAL
        buffer=buffer,
        size=FRAME_BYTES,
    )
    stages = vk.VK_PIPELINE_STAGE_TRANSFER_BIT, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
    vk.vkBeginCommandBuffer(commands[0], vk.VkCommandBufferBeginInfo())
    vk.vkCmdFillBuffer(commands[0], buffer, 0, FRAME_BYTES, COLOUR)
    vk.vkCmdPipelineBarrier(commands[0], *stages, 0, 0, None, 1, [handover], 0, None)
    vk.vkEndCommandBuffer(commands[0])
    queue = vk.vkGetDeviceQueue(device, family, 0)
    vk.vkQueueSubmit(queue, 1, [vk.VkSubmitInfo(pCommandBuffers=commands)], None)
    vk.vkQueueWaitIdle(queue)
    vk.vkDestroyCommandPool(device, pool, None)


@contextlib.contextmanager
def drawn_frame() -> Iterator[Frame]:
    with contextlib.ExitStack() as undo:
        application = vk.VkApplicationInfo(apiVersion=vk.VK_MAKE_VERSION(1, 1, 0))
        instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
        undo.callback(vk.vkDestroyInstance, instance, None)
        gpu, family = choose_gpu(instance)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pQueueCreateInfos=[queue], ppEnabledExtensionNames=["VK_KHR_external_memory_fd"]
        )
        undo.callback(vk.vkDestroyDevice, device := vk.vkCreateDevice(gpu, info, None), None)

        external = vk.VkExternalMemoryBufferCreateInfo(handleTypes=OPAQUE_FD)
        usage = vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        info = vk.VkBufferCreateInfo(pNext=external, size=FRAME_BYTES, usage=usage)
        buffer = vk.vkCreateBuffer(device, info, None)
        undo.callback(vk.vkDestroyBuffer, device, buffer, None)
        memory, size = allocate(gpu, device, buffer)
        undo.callback(vk.vkFreeMemory, device, memory, None)
        vk.vkBindBufferMemory(device, buffer, memory, 0)
        fill(device, family, buffer)

        export = vk.vkGetDeviceProcAddr(device, "vkGetMemoryFdKHR")
        fd = export(device, vk.VkMemoryGetFdInfoKHR(memory=memory, handleType=OPAQUE_FD))
        undo.callback(os.close, fd)
        yield Frame(fd, size, uuid_of(gpu))


def main() -> None:
    with drawn_frame() as frame, overspill.Space("64MiB") as space:
        shared = overspill.import_memory(frame.fd, frame.size, frame.gpu, dedicated=True)
        pixels = space.array(SHAPE, "uint32")
        overspill.copy(pixels, shared[:FRAME_BYTES].view("uint32").reshape(SHAPE))
        if not (pixels.numpy() == COLOUR).all():
            sys.exit("The frame is not what Vulkan drew.")
        print(f"{pixels.size:,} pixels went from Vulkan on {shared.device} to {pixels.device}.")


if __name__ == "__main__":
    main()
